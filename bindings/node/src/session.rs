//! Sessions.

use std::sync::{Arc, Mutex, PoisonError};

use napi_derive::napi;
use ravelin::PublishRule;
use serde_json::{Value, json};

use crate::detached::DetachedCommand;
use crate::failure::{Fallible, to_fallible};
use crate::files::Files;
use crate::process::{CommandSpec, Process, start_process};

#[napi]
pub struct Session {
    /// `stop` replaces it, so that its descriptor does not wait for the garbage collector.
    session: Mutex<Arc<ravelin::Session>>,
}

impl From<ravelin::Session> for Session {
    fn from(session: ravelin::Session) -> Self {
        Self { session: Mutex::new(session.into()) }
    }
}

#[napi]
pub fn open_session(name: String) -> Session {
    ravelin::Session::open(&name).into()
}

#[napi]
pub async fn list_sessions() -> Fallible<String> {
    to_fallible(ravelin::Session::list_async().await.map(|sessions| {
        let records = sessions.iter().map(|(via, listing)| {
            json!({
                "name": listing.name,
                "via": via.name(),
                "age_ms": listing.age.as_millis(),
                "command_count": listing.commands,
            })
        });
        Value::from_iter(records).to_string()
    }))
}

impl Session {
    fn get_handle(&self) -> Arc<ravelin::Session> {
        Arc::clone(&self.session.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

#[napi]
impl Session {
    #[napi]
    pub async fn start_process(&self, spec: CommandSpec) -> Fallible<Process> {
        start_process(spec, |program| self.get_handle().command(program)).await
    }

    #[napi]
    pub async fn is_running(&self) -> Fallible<bool> {
        to_fallible(self.get_handle().is_running_async().await)
    }

    #[napi]
    pub async fn stop(&self) -> Fallible<()> {
        let session = self.get_handle();
        let result = session.stop_async().await;
        let unowned_session = ravelin::Session::open(session.name());
        *self.session.lock().unwrap_or_else(PoisonError::into_inner) = unowned_session.into();
        to_fallible(result)
    }

    #[napi]
    pub fn get_files(&self) -> Files {
        self.get_handle().files().into()
    }

    #[napi]
    pub async fn spawn_detached(&self, spec: CommandSpec) -> Fallible<DetachedCommand> {
        let command = spec.build_command(|program| self.get_handle().command(program));
        to_fallible(command.spawn_detached_async().await.map(DetachedCommand::from))
    }

    #[napi]
    pub fn get_detached(&self, id: i64) -> DetachedCommand {
        self.get_handle().detached_command(id as u64).into()
    }

    #[napi]
    pub async fn list_detached(&self) -> Fallible<String> {
        to_fallible(self.get_handle().list_detached_async().await.map(|listings| {
            let records = listings.iter().map(|listing| {
                json!({
                    "id": listing.id,
                    "command_line": listing.command_line,
                    "age_ms": listing.age.as_millis(),
                    "is_running": listing.outcome.is_none(),
                })
            });
            Value::from_iter(records).to_string()
        }))
    }

    #[napi]
    pub async fn add_net(&self, rule: String) -> Fallible<()> {
        to_fallible(self.get_handle().add_net_async(&rule).await)
    }

    #[napi]
    pub async fn add_port(
        &self,
        port: u16,
        host_port: u16,
        allows_all_users: bool,
    ) -> Fallible<u16> {
        let rule = PublishRule { port, host_port, allows_all_users };
        to_fallible(self.get_handle().add_port_async(rule).await)
    }

    #[napi]
    pub async fn list_ports(&self) -> Fallible<String> {
        to_fallible(
            self.get_handle().list_ports_async().await.map(|rules| json!(rules).to_string()),
        )
    }
}
