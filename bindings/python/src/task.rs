//! Runs the library's futures on a private tokio runtime, and signals completion on a descriptor.
//!
//! The runtime's threads never take the GIL, so they are harmless while the interpreter exits.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};
use tokio::runtime::{Builder, EnterGuard, Runtime};
use tokio::task::AbortHandle;

use crate::error::to_exception;
use crate::fork::ProcessLocal;

const WORKER_THREAD_COUNT: usize = 2;
const MAX_BLOCKING_THREAD_COUNT: usize = 64;

/// The runtime, and the process that it belongs to: its threads do not survive a fork. The
/// runtime's own threads do not lock it, so it is free during `os.fork`.
static RUNTIME: Mutex<Option<(u32, &'static Runtime)>> = Mutex::new(None);

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn get_runtime() -> io::Result<&'static Runtime> {
    let mut slot = lock(&RUNTIME);
    if let Some((_, runtime)) = slot.filter(|(pid, _)| *pid == std::process::id()) {
        return Ok(runtime);
    }
    let runtime = Builder::new_multi_thread()
        .worker_threads(WORKER_THREAD_COUNT)
        .max_blocking_threads(MAX_BLOCKING_THREAD_COUNT)
        .thread_name("ravelin")
        .enable_io()
        .enable_time()
        .build()?;
    Ok(slot.insert((std::process::id(), Box::leak(Box::new(runtime)))).1)
}

/// While the guard lives, the library reaps processes on another thread instead of blocking.
pub fn enter_runtime() -> Option<EnterGuard<'static>> {
    let is_inside = tokio::runtime::Handle::try_current().is_ok();
    (!is_inside).then(get_runtime)?.ok().map(Runtime::enter)
}

/// Converts a task's result, once the GIL is held.
type Conversion = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

struct Completion {
    event_fd: OwnedFd,
    result: Mutex<Option<Conversion>>,
}

/// Signals the completion when dropped, so that a panic wakes the waiter too.
struct CompletionGuard(Arc<Completion>);

impl Drop for CompletionGuard {
    fn drop(&mut self) {
        let _ = rustix::io::write(&self.0.event_fd, &1_u64.to_ne_bytes());
    }
}

struct AbortGuard(AbortHandle);

impl Drop for AbortGuard {
    fn drop(&mut self) {
        self.0.abort();
    }
}

type TaskState = (Arc<Completion>, AbortGuard);

/// An operation in progress. Dropping it cancels the operation.
#[pyclass(frozen, module = "ravelin._native")]
pub struct Task {
    #[pyo3(get)]
    fd: RawFd,
    /// `None` after `close`.
    state: Mutex<Option<ProcessLocal<TaskState>>>,
}

impl Task {
    pub fn spawn<T>(
        future: impl Future<Output = ravelin::Result<T>> + Send + 'static,
    ) -> PyResult<Self>
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let event_fd = eventfd(0, EventfdFlags::CLOEXEC).map_err(io::Error::from)?;
        let fd = event_fd.as_raw_fd();
        let completion = Arc::new(Completion { event_fd, result: Mutex::new(None) });
        let guard = CompletionGuard(Arc::clone(&completion));
        let handle = get_runtime()?.spawn(async move {
            let guard = guard;
            let result = future.await;
            *lock(&guard.0.result) = Some(Box::new(move |py| {
                result.map_err(|error| to_exception(py, error))?.into_py_any(py)
            }));
        });
        let state = ProcessLocal::new((completion, AbortGuard(handle.abort_handle())));
        Ok(Self { fd, state: Mutex::new(Some(state)) })
    }

    /// For a call that has no async variant. Once it has started, it cannot be cancelled.
    pub fn spawn_blocking<T>(
        call: impl FnOnce() -> ravelin::Result<T> + Send + 'static,
    ) -> PyResult<Self>
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        Self::spawn(
            async move { tokio::task::spawn_blocking(call).await.map_err(io::Error::from)? },
        )
    }
}

#[pymethods]
impl Task {
    /// Returns the result, or raises the error. Call it once, after `fd` has become readable.
    fn take_result(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let conversion = match &*lock(&self.state) {
            Some(state) => lock(&state.get()?.0.result).take(),
            None => None,
        };
        conversion.ok_or_else(|| PyRuntimeError::new_err("the task ended without a result"))?(py)
    }

    /// Cancels the operation if it is unfinished, and closes `fd`.
    fn close(&self) {
        let state = lock(&self.state).take();
        drop(state);
    }
}
