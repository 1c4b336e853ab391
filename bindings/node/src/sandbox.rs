//! A sandbox's rules.

use napi_derive::napi;
use ravelin::Error;

use crate::failure::{Fallible, to_fallible};
use crate::process::{CommandSpec, Process, start_process};
use crate::session::Session;

#[napi]
pub struct Sandbox {
    sandbox: ravelin::Sandbox,
}

/// `rules` is a JSON object of configuration keys.
#[napi]
pub fn create_sandbox(rules: String) -> Fallible<Sandbox> {
    let table =
        rules.parse::<serde_json::Value>().map_err(|error| Error::Invalid(error.to_string()));
    let sandbox = table.and_then(|table| ravelin::Sandbox::from_table(&table));
    to_fallible(sandbox.map(|sandbox| Sandbox { sandbox }))
}

#[napi]
pub fn load_sandbox(path: String) -> Fallible<Sandbox> {
    to_fallible(ravelin::Sandbox::from_config_file(path).map(|sandbox| Sandbox { sandbox }))
}

#[napi]
impl Sandbox {
    #[napi]
    pub async fn start_process(&self, spec: CommandSpec) -> Fallible<Process> {
        start_process(spec, |program| self.sandbox.command(program)).await
    }

    #[napi]
    pub async fn start_session(&self, name: String, is_detached: bool) -> Fallible<Session> {
        let session = match is_detached {
            true => self.sandbox.start_detached_async(&name).await,
            false => self.sandbox.start_async(&name).await,
        };
        to_fallible(session.map(Session::from))
    }
}
