//! Abstracts over blocking and tokio. Code that waits is written once, as `async`, on top of
//! [`Wait`]. A blocking wait completes in its first poll.

use std::io;
use std::os::fd::BorrowedFd;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

/// How long a wait continues after cancellation, because the command may already be running.
const CANCEL_GRACE_PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub enum Wait<'a> {
    Block,
    /// Blocks, and fails `CANCEL_GRACE_PERIOD` after this descriptor becomes readable.
    Cancellable(BorrowedFd<'a>),
    #[cfg(feature = "tokio")]
    Tokio,
}

impl Wait<'_> {
    /// Returns when one of `fds` has `events`, or has hung up.
    pub async fn wait_for_events(
        self,
        fds: &[BorrowedFd<'_>],
        events: PollFlags,
        deadline: Option<Instant>,
    ) -> io::Result<()> {
        let build_poll_fds = || fds.iter().map(|fd| PollFd::from_borrowed_fd(*fd, events));
        match self {
            Self::Block => poll_until(&mut Vec::from_iter(build_poll_fds()), deadline),
            Self::Cancellable(cancel) => {
                let cancel = PollFd::from_borrowed_fd(cancel, PollFlags::IN);
                let mut poll_fds = Vec::from_iter(build_poll_fds().chain([cancel]));
                poll_until(&mut poll_fds, deadline)?;
                if poll_fds.pop().is_some_and(|cancel| cancel.revents().is_empty()) {
                    return Ok(());
                }
                poll_until(&mut poll_fds, Some(Instant::now() + CANCEL_GRACE_PERIOD))
                    .map_err(|_| io::ErrorKind::Interrupted.into())
            }
            #[cfg(feature = "tokio")]
            Self::Tokio => poll_in_tokio(fds, events, deadline).await,
        }
    }

    /// As [`wait_for_events`](Self::wait_for_events), but reaching `deadline` is not an error.
    pub async fn wait_until_readable(
        self,
        fds: &[BorrowedFd<'_>],
        deadline: Option<Instant>,
    ) -> io::Result<()> {
        match self.wait_for_events(fds, PollFlags::IN, deadline).await {
            Err(error) if error.kind() == io::ErrorKind::TimedOut => Ok(()),
            result => result,
        }
    }

    pub fn is_async(self) -> bool {
        !matches!(self, Self::Block | Self::Cancellable(_))
    }

    /// Runs `task`, which may block on the file system or a fork, off the executor's threads.
    pub async fn run_blocking<T: Send + 'static>(
        self,
        task: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<T> {
        match self {
            Self::Block | Self::Cancellable(_) => Ok(task()),
            #[cfg(feature = "tokio")]
            Self::Tokio => Ok(tokio::task::spawn_blocking(task).await?),
        }
    }
}

/// Whether this thread belongs to an async runtime, so that a `Drop` must not block.
#[cfg(target_os = "linux")]
pub fn is_in_runtime() -> bool {
    #[cfg(feature = "tokio")]
    return tokio::runtime::Handle::try_current().is_ok();
    #[cfg(not(feature = "tokio"))]
    false
}

fn poll_until(fds: &mut [PollFd], deadline: Option<Instant>) -> io::Result<()> {
    loop {
        let remaining = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        match poll(fds, remaining.and_then(|remaining| remaining.try_into().ok()).as_ref()) {
            Ok(0) => return Err(io::ErrorKind::TimedOut.into()),
            Err(Errno::INTR) => {}
            result => return Ok(result.map(drop)?),
        }
    }
}

/// Runs a future whose waits all block, so that it completes in one poll.
pub fn block_on<T>(task: impl Future<Output = T>) -> T {
    match pin!(task).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => value,
        Poll::Pending => unreachable!("a blocking wait never yields"),
    }
}

/// Waits for `events` in the tokio reactor. Tokio's pipe types accept any descriptor, and a new
/// registration reports existing readiness, so no edge is missed between two waits.
#[cfg(feature = "tokio")]
async fn poll_in_tokio(
    fds: &[BorrowedFd<'_>],
    events: PollFlags,
    deadline: Option<Instant>,
) -> io::Result<()> {
    use std::future::poll_fn;

    use tokio::net::unix::pipe::{Receiver, Sender};

    let (mut readers, mut writers) = (Vec::new(), Vec::new());
    for fd in fds {
        match fd.try_clone_to_owned()? {
            fd if events == PollFlags::OUT => writers.push(Sender::from_owned_fd_unchecked(fd)?),
            fd => readers.push(Receiver::from_owned_fd_unchecked(fd)?),
        }
    }
    let readiness = poll_fn(|context| {
        let readable = readers.iter().map(|fd| fd.poll_read_ready(context)).find(Poll::is_ready);
        let writable = writers.iter().map(|fd| fd.poll_write_ready(context)).find(Poll::is_ready);
        readable.or(writable).unwrap_or(Poll::Pending)
    });
    match deadline {
        Some(deadline) => tokio::time::timeout_at(deadline.into(), readiness).await?,
        None => readiness.await,
    }
}
