! Lets a solver that keeps its own loop be trained by exarl_lite. Fortran 2008; compile it with
! the solver. It has the calls of exarl.h, whose comments say more.
!
!     call exarl_open(observations, actions, low, high)
!     do while (exarl_next_episode(seed))
!       set the start; reward = 0; status = EXARL_RUNNING
!       do while (exarl_exchange(observation, reward, status, action))
!         advance; fill observation and reward; set status at the end
!       end do
!     end do
module exarl
  use, intrinsic :: iso_c_binding
  use, intrinsic :: iso_fortran_env, only: error_unit, output_unit
  implicit none
  private
  public :: exarl_open, exarl_open_discrete, exarl_next_episode, exarl_exchange, exarl_info
  integer, parameter, public :: EXARL_RUNNING = 0, EXARL_TERMINATED = 1, EXARL_TRUNCATED = 2

  type(c_ptr), save :: from_trainer = c_null_ptr, to_trainer = c_null_ptr
  integer, save :: action_count = 0
  ! The buffer of a C stream is lost if a signal interrupts its write, so the module has its own.
  character(kind=c_char), save :: unsent(4096)
  integer, save :: held = 0

  type, bind(c) :: pollfd
    integer(c_int) :: descriptor
    integer(c_short) :: events, returned_events
  end type

  interface exarl_open
    module procedure open_each, open_alike
  end interface

  ! Fortran's own streams need not work on a pipe, so C's are used.
  interface
    type(c_ptr) function fopen(path, mode) bind(c)
      import
      character(kind=c_char), intent(in) :: path(*), mode(*)
    end function
    integer(c_size_t) function c_write(descriptor, data, count) bind(c, name='write')
      import
      integer(c_int), value :: descriptor
      character(kind=c_char), intent(in) :: data(*)
      integer(c_size_t), value :: count
    end function
    integer(c_size_t) function fread(data, size, count, file) bind(c)
      import
      character(kind=c_char), intent(out) :: data(*)
      integer(c_size_t), value :: size, count
      type(c_ptr), value :: file
    end function
    integer(c_int) function fileno(file) bind(c)
      import
      type(c_ptr), value :: file
    end function
    integer(c_int) function feof(file) bind(c)
      import
      type(c_ptr), value :: file
    end function
    subroutine clearerr(file) bind(c)
      import
      type(c_ptr), value :: file
    end subroutine
    integer(c_int) function c_poll(watched, count, milliseconds) bind(c, name='poll')
      import
      type(pollfd), intent(inout) :: watched
      integer(c_long), value :: count
      integer(c_int), value :: milliseconds
    end function
  end interface

  character(kind=c_char), parameter :: as_bytes(1) = c_null_char

contains

  subroutine open_each(observations, actions, low, high)
    integer, intent(in) :: observations, actions
    real(c_double), intent(in) :: low(:), high(:)
    if (size(low) /= actions .or. size(high) /= actions) &
      call fail('low and high need a bound for each action.')
    call connect(actions)
    call begin(1, observations, actions)
    call send(transfer([low, high], as_bytes))
    call push()
  end subroutine

  subroutine open_alike(observations, actions, low, high)
    integer, intent(in) :: observations, actions
    real(c_double), intent(in) :: low, high
    call open_each(observations, actions, spread(low, 1, actions), spread(high, 1, actions))
  end subroutine

  ! The choice arrives in action(1), from 0 up.
  subroutine exarl_open_discrete(observations, choices)
    integer, intent(in) :: observations, choices
    call connect(1)
    call begin(2, observations, choices)
    call push()
  end subroutine

  logical function exarl_next_episode(seed)
    integer, intent(out) :: seed
    call begin(3, 0, 0)
    seed = answer()
    exarl_next_episode = seed /= 0
  end function

  logical function exarl_exchange(observation, reward, status, action)
    real(c_double), intent(in) :: observation(:), reward
    integer, intent(in) :: status
    real(c_double), intent(inout) :: action(:)
    character(kind=c_char) :: bytes(8 * action_count)
    call begin(4, size(observation), status)
    if (size(action) /= action_count) call fail('action has another size than exarl_open said.')
    call send(transfer([reward, observation], as_bytes))
    exarl_exchange = .false.
    if (status /= EXARL_RUNNING) then
      call push()
    else if (answer() /= 0) then
      exarl_exchange = received(bytes)
      if (exarl_exchange) action = transfer(bytes, action)
    end if
  end function

  subroutine exarl_info(key, value)
    character(*), intent(in) :: key
    real(c_double), intent(in) :: value
    call begin(5, len_trim(key), 0)
    call send([transfer(value, as_bytes), transfer(trim(key), as_bytes)])
  end subroutine

  subroutine connect(actions)
    integer, intent(in) :: actions
    if (c_associated(to_trainer)) call fail('exarl_open was called twice.')
    from_trainer = pipe('EXARL_TO_SOLVER', 'rb')
    to_trainer = pipe('EXARL_FROM_SOLVER', 'wb')
    action_count = actions
  end subroutine

  type(c_ptr) function pipe(variable, mode)
    character(*), intent(in) :: variable, mode
    character(4096) :: path
    integer :: status
    call get_environment_variable(variable, path, status=status)
    if (status /= 0) call fail('start this program through exarl_lite.Solver.')
    pipe = fopen(trim(path) // c_null_char, mode // c_null_char)
    if (.not. c_associated(pipe)) &
      call fail('cannot open the pipes. To run on other nodes, give the Solver hosts, ' // &
                'and keep the rank that talks on the first of {host}.')
  end function

  subroutine begin(kind, first, second)
    integer, intent(in) :: kind, first, second
    call send(transfer(int([int(z'31525845'), kind, first, second], c_int32_t), as_bytes))
  end subroutine

  subroutine send(bytes)
    character(kind=c_char), intent(in) :: bytes(:)
    if (.not. c_associated(to_trainer)) call fail('call exarl_open first.')
    if (size(bytes) <= size(unsent) - held) then
      unsent(held + 1:held + size(bytes)) = bytes
      held = held + size(bytes)
    else
      call push()
      call write_all(bytes)
    end if
  end subroutine

  subroutine push()
    flush (output_unit)
    call write_all(unsent(:held))
    held = 0
  end subroutine

  ! A signal, such as a profiler's, can cut a write or a read short. Both then go on.
  subroutine write_all(bytes)
    character(kind=c_char), intent(in), contiguous :: bytes(:)
    integer(c_size_t) :: done, written
    done = 0
    do while (done < size(bytes))
      written = c_write(fileno(to_trainer), bytes(done + 1:), size(bytes) - done)
      if (written > 0) then
        done = done + written
      else if (broken(to_trainer)) then
        call fail('the trainer has gone.')
      end if
    end do
  end subroutine

  logical function received(bytes)
    character(kind=c_char), intent(out), contiguous :: bytes(:)
    integer(c_size_t) :: done
    done = 0
    do
      done = done + fread(bytes(done + 1:), 1_c_size_t, size(bytes) - done, from_trainer)
      received = done == size(bytes)
      if (received) return
      if (feof(from_trainer) /= 0) return
      if (broken(from_trainer)) return
      call clearerr(from_trainer)
    end do
  end function

  ! Fortran cannot read errno. Asked for no event, poll reports only a closed or faulty pipe.
  logical function broken(file)
    type(c_ptr), intent(in) :: file
    type(pollfd) :: watched
    watched = pollfd(fileno(file), 0_c_short, 0_c_short)
    broken = c_poll(watched, 1_c_long, 0_c_int) > 0
  end function

  integer function answer()
    character(kind=c_char) :: bytes(4)
    call push()
    answer = 0
    if (received(bytes)) answer = transfer(bytes, 0_c_int32_t)
  end function

  subroutine fail(problem)
    character(*), intent(in) :: problem
    write (error_unit, '(2a)') 'exarl: ', problem
    stop 1
  end subroutine

end module
