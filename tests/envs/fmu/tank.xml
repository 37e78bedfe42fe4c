<fmiModelDescription fmiVersion="2.0" modelName="tank" guid="tank" numberOfEventIndicators="0">
  <ModelExchange modelIdentifier="tank"/>
  <CoSimulation modelIdentifier="tank"/>
  <ModelVariables>
    <ScalarVariable name="u" valueReference="0" causality="input"><Real start="0"/></ScalarVariable>
    <ScalarVariable name="tank.level" valueReference="1" causality="output" initial="exact"><Real start="0"/></ScalarVariable>
    <ScalarVariable name="der(x)" valueReference="2"><Real derivative="2"/></ScalarVariable>
    <ScalarVariable name="y[1]" valueReference="3" causality="output"><Real/></ScalarVariable>
    <ScalarVariable name="gain" valueReference="4" causality="output"><Real/></ScalarVariable>
    <ScalarVariable name="tank.area" valueReference="5" causality="parameter" variability="fixed"><Real start="1"/></ScalarVariable>
    <ScalarVariable name="fault_time" valueReference="6" causality="parameter" variability="fixed"><Real start="2"/></ScalarVariable>
    <ScalarVariable name="target" valueReference="7" causality="input"><Real start="0"/></ScalarVariable>
    <ScalarVariable name="fault" valueReference="0" causality="parameter" variability="fixed"><Integer start="0"/></ScalarVariable>
    <ScalarVariable name="worker" valueReference="1" variability="discrete"><Integer/></ScalarVariable>
    <ScalarVariable name="was_marked" valueReference="2" variability="discrete"><Integer/></ScalarVariable>
  </ModelVariables>
  <ModelStructure><Derivatives><Unknown index="3"/></Derivatives></ModelStructure>
</fmiModelDescription>
