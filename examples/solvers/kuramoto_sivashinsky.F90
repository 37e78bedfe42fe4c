! The equation of examples/kuramoto_sivashinsky.py, as a program with its own loop.
!
! It can be built in three ways. docs/solvers.md has the commands.
!   With no flag, it runs a P controller for one episode of each seed on its command line.
!   With -DTRAIN, exarl_lite starts it and chooses the actions.
!   With -DPOLICY, it runs an exported policy in place of the P controller.
module flame
  use, intrinsic :: iso_fortran_env, only: wp => real64
  implicit none
  integer, parameter :: points = 32, waves = 15, actuators = 4, sensors = 8, last_step = 100
  real(wp), parameter :: length = 22, time_step = 0.25_wp, strongest = 0.5_wp, pi = acos(-1.0_wp)

  real(wp) :: u(points), readings(sensors), k(waves), decay(waves), first(waves), second(waves)
  complex(wp) :: modes(waves), basis(waves, points), bumps(waves, actuators)
  integer :: steps

contains

  subroutine prepare()
    real(wp) :: x(points), z(waves), gap(points)
    integer :: i
    x = [(i * length / points, i = 0, points - 1)]
    k = [(2 * pi * i / length, i = 1, waves)]
    do i = 1, points
      basis(:, i) = exp(cmplx(0, -k * x(i), wp))
    end do
    do i = 1, actuators
      gap = modulo(x - (i - 1) * length / actuators + length / 2, length) - length / 2
      bumps(:, i) = matmul(basis, exp(-gap**2 / 2))
    end do
    z = time_step * (k**2 - k**4)
    decay = exp(z)
    first = (decay - 1) / z
    second = (decay - 1 - z) / z**2
  end subroutine

  function normal(count)
    integer, intent(in) :: count
    real(wp) :: normal(count), draws(count, 2)
    call random_number(draws)
    normal = sqrt(-2 * log(1 - draws(:, 1))) * cos(2 * pi * draws(:, 2))
  end function

  function field(of)
    complex(wp), intent(in) :: of(waves)
    real(wp) :: field(points)
    field = 2 * real(matmul(conjg(of), basis)) / points
  end function

  function change(of, forcing)
    complex(wp), intent(in) :: of(waves), forcing(waves)
    complex(wp) :: change(waves)
    real(wp) :: squared(points)
    squared = field(of)**2
    change = time_step * (forcing - cmplx(0, k / 2, wp) * matmul(basis, squared))
  end function

  subroutine integrate(substeps, action)
    integer, intent(in) :: substeps
    real(wp), intent(in) :: action(actuators)
    complex(wp) :: forcing(waves), now(waves), guess(waves)
    integer :: i
    forcing = matmul(bumps, action)
    do i = 1, substeps
      now = change(modes, forcing)
      guess = decay * modes + first * now
      modes = guess + second * (change(guess, forcing) - now)
    end do
    u = field(modes)
    readings = u(::points / sensors) + 0.1_wp * normal(sensors)
  end subroutine

  subroutine start(seed)
    integer, intent(in) :: seed
    integer :: i, words
    call random_seed(size=words)
    call random_seed(put=[(ieor(seed, 7919 * i), i = 1, words)])
    u = 0.5_wp * normal(points)
    modes = matmul(basis, u)
    call integrate(160, spread(0.0_wp, 1, actuators))
    steps = 0
  end subroutine

  ! Applies the action for one control interval, and returns that step's cost.
  real(wp) function advance(action)
    real(wp), intent(in) :: action(actuators)
    call integrate(4, action)
    steps = steps + 1
    advance = sum(u**2) / points + 0.1_wp * sum(action**2) / actuators
  end function

end module

program main
  use flame
#if defined(TRAIN)
  use exarl
#elif defined(POLICY)
  use policy
#endif
  implicit none
  real(wp) :: action(actuators), reward
  integer :: seed

  call prepare()
  call run()

contains

#if defined(TRAIN)
  subroutine run()
    call exarl_open(sensors, actuators, -strongest, strongest)
    do while (exarl_next_episode(seed))
      call start(seed)
      reward = 0
      do while (exarl_exchange(readings, reward, merge(EXARL_TRUNCATED, EXARL_RUNNING, steps == last_step), action))
        reward = -advance(action)
        call exarl_info('energy', sum(u**2) / points)
      end do
    end do
  end subroutine
#else
  subroutine run()
    character(20) :: word
    real(wp) :: total
    integer :: i
    do i = 1, command_argument_count()
      call get_command_argument(i, word)
      read (word, *) seed
      call start(seed)
      reward = 0
      total = 0
      do while (steps < last_step)
        call control()
        reward = -advance(action)
        total = total + reward
      end do
      print '(a, i0, a, f0.6)', 'seed ', seed, ': return ', total
    end do
  end subroutine

#if defined(POLICY)
  subroutine control()
    type(policy_state), save :: state
    real :: chosen(actuators)
    if (steps == 0) call policy_reset(state)
    if (policy_act(state, real(readings), real(reward), action=chosen) == POLICY_BAD_INPUT) error stop
    action = chosen
  end subroutine
#else
  subroutine control()
    action = 0.375_wp * (readings(2::2) + cshift(readings(2::2), -1)) - 1.26_wp * readings(1::2)
    action = max(-strongest, min(strongest, action))
  end subroutine
#endif
#endif

end program
