! As signalled.c, whose timer it uses.
program signalled
  use, intrinsic :: iso_fortran_env, only: real64
  use exarl
  implicit none
  interface
    subroutine start_timer() bind(c)
    end subroutine
  end interface
  integer, parameter :: count = 20000
  real(real64), save :: seen(count) = 0, action(count)
  integer :: seed
  call start_timer()
  call exarl_open(count, count, 0.0_real64, real(count, real64))
  do while (exarl_next_episode(seed))
    do while (exarl_exchange(seen, 0.0_real64, EXARL_RUNNING, action))
      seen = action
      call exarl_info('steps', 1.0_real64)
    end do
  end do
  print '(a)', 'ended in good order'
end program
