<?xml version="1.0" encoding="UTF-8"?>
<fmiModelDescription fmiVersion="2.0" modelName="heater" guid="exarl-lite-heater-1"
    description="A water heater with dead time" variableNamingConvention="structured">
  <CoSimulation modelIdentifier="heater" canHandleVariableCommunicationStepSize="true"
      canNotUseMemoryManagementFunctions="true"/>
  <DefaultExperiment startTime="0" stopTime="500" stepSize="5"/>
  <ModelVariables>
    <ScalarVariable name="valve.command" valueReference="0" causality="input" description="The wanted position of the steam valve, from 0 to 1">
      <Real start="0.5" min="0" max="1"/>
    </ScalarVariable>
    <ScalarVariable name="sensor.T" valueReference="1" causality="output" description="The thermometer at the outlet, in degrees C">
      <Real/>
    </ScalarVariable>
    <ScalarVariable name="sensor.flow" valueReference="2" causality="output" description="The flowmeter, in kg/s">
      <Real/>
    </ScalarVariable>
    <ScalarVariable name="valve.position" valueReference="7" causality="output" description="It follows the command with a lag">
      <Real/>
    </ScalarVariable>
    <ScalarVariable name="outlet.T" valueReference="3" description="The true temperature at the outlet, in degrees C">
      <Real/>
    </ScalarVariable>
    <ScalarVariable name="heater.T" valueReference="4" description="The temperature in the heater, in degrees C">
      <Real/>
    </ScalarVariable>
    <ScalarVariable name="heater.power" valueReference="5" causality="parameter" variability="fixed" description="With the valve open, in kW">
      <Real start="600"/>
    </ScalarVariable>
    <ScalarVariable name="pipe.mass" valueReference="6" causality="parameter" variability="fixed" description="The water in the pipe, in kg">
      <Real start="30" min="0.1"/>
    </ScalarVariable>
    <ScalarVariable name="seed" valueReference="0" causality="parameter" variability="fixed" description="Of the start, the load and the noise">
      <Integer start="1"/>
    </ScalarVariable>
  </ModelVariables>
  <ModelStructure>
    <Outputs>
      <Unknown index="2" dependencies=""/>
      <Unknown index="3" dependencies=""/>
      <Unknown index="4" dependencies=""/>
    </Outputs>
    <InitialUnknowns>
      <Unknown index="2"/>
      <Unknown index="3"/>
      <Unknown index="4"/>
    </InitialUnknowns>
  </ModelStructure>
</fmiModelDescription>
