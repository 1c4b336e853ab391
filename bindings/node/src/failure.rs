//! The library's errors as values, which `lib/errors.mjs` throws as typed errors.

use napi::Either;
use napi_derive::napi;
use ravelin::Error;
use serde_json::json;

/// A result whose error keeps its fields. A rejected promise would have only a message.
pub type Fallible<T> = Either<T, Failure>;

#[napi]
pub struct Failure {
    /// JSON with `code`, `message` and the properties of that kind of error.
    #[napi(readonly)]
    pub fields: String,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let mut fields = match &error {
            Error::File(error) => json!({
                "code": "file",
                "kind": error.kind.as_str(),
                "path": error.path.to_string_lossy(),
                "denials": error.denials,
            }),
            Error::Conflict(paths) => {
                let paths = Vec::from_iter(paths.iter().map(|path| path.to_string_lossy()));
                json!({"code": "conflict", "paths": paths})
            }
            _ => json!({"code": error.get_name()}),
        };
        fields["message"] = error.to_string().into();
        Self { fields: fields.to_string() }
    }
}

pub fn to_fallible<T>(result: ravelin::Result<T>) -> Fallible<T> {
    result.map_or_else(|error| Either::B(error.into()), Either::A)
}

/// Like [`to_fallible`], for a call that blocks.
pub async fn run_blocking<T: Send + 'static>(
    call: impl FnOnce() -> ravelin::Result<T> + Send + 'static,
) -> Fallible<T> {
    let result = tokio::task::spawn_blocking(call).await;
    to_fallible(result.unwrap_or_else(|error| Err(Error::Io(error.into()))))
}
