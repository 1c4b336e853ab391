//! Converts the library's errors to the exceptions of `ravelin._errors`.

use pyo3::prelude::*;
use ravelin::Error;

pub fn to_exception(py: Python<'_>, error: Error) -> PyErr {
    let exception = py.import("ravelin._errors").and_then(|module| match error {
        Error::Io(error) => Err(error.into()),
        Error::File(ref file_error) => {
            let ravelin::FileError { kind, path, errno, .. } = file_error;
            let arguments = (kind.as_str(), *errno, error.to_string(), path.as_os_str());
            module.call_method1("create_file_error", arguments)
        }
        Error::Conflict(ref paths) => {
            module.call_method1("ConflictError", (error.to_string(), paths.clone()))
        }
        _ => module.call_method1("create_error", (error.get_name(), error.to_string())),
    });
    exception.map_or_else(|error| error, PyErr::from_value)
}

/// Runs `call` with the GIL released.
pub fn call_detached<T: Send>(
    py: Python<'_>,
    call: impl FnOnce() -> ravelin::Result<T> + Send,
) -> PyResult<T> {
    py.detach(call).map_err(|error| to_exception(py, error))
}
