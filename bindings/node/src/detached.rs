//! Commands that run in a session with no client attached.

use std::io::ErrorKind;

use napi::bindgen_prelude::Buffer;
use napi_derive::napi;
use ravelin::{Error, Report};
use serde_json::json;
use tokio::sync::Notify;

use crate::failure::{Fallible, to_fallible};

/// Interrupts one wait, which would otherwise keep Node's event loop alive.
#[napi]
#[derive(Default)]
pub struct Cancellation {
    notify: Notify,
}

#[napi]
impl Cancellation {
    #[napi(constructor)]
    pub fn new() -> Self {
        Self::default()
    }

    #[napi]
    pub fn cancel(&self) {
        self.notify.notify_one();
    }
}

impl Cancellation {
    async fn race<T>(&self, call: impl Future<Output = ravelin::Result<T>>) -> ravelin::Result<T> {
        tokio::select! {
            result = call => result,
            () = self.notify.notified() => Err(Error::Io(ErrorKind::Interrupted.into())),
        }
    }
}

#[napi(object, object_from_js = false)]
pub struct LogChunk {
    pub data: Buffer,
    pub dropped_bytes: i64,
    pub next_offset: i64,
    pub is_complete: bool,
}

#[napi]
pub struct DetachedCommand {
    command: ravelin::DetachedCommand,
}

impl From<ravelin::DetachedCommand> for DetachedCommand {
    fn from(command: ravelin::DetachedCommand) -> Self {
        Self { command }
    }
}

fn convert_chunk(chunk: ravelin::LogChunk) -> LogChunk {
    LogChunk {
        data: chunk.bytes.into(),
        dropped_bytes: chunk.dropped_bytes as i64,
        next_offset: chunk.next_offset as i64,
        is_complete: chunk.is_complete,
    }
}

#[napi]
impl DetachedCommand {
    #[napi]
    pub fn get_id(&self) -> i64 {
        self.command.id() as i64
    }

    #[napi]
    pub async fn read_log(&self, offset: i64) -> Fallible<LogChunk> {
        to_fallible(self.command.read_log_async(offset as u64).await.map(convert_chunk))
    }

    #[napi]
    pub async fn follow_log(&self, offset: i64, cancellation: &Cancellation) -> Fallible<LogChunk> {
        let chunk = cancellation.race(self.command.follow_log_async(offset as u64)).await;
        to_fallible(chunk.map(convert_chunk))
    }

    #[napi]
    pub async fn wait(&self, cancellation: &Cancellation) -> Fallible<String> {
        let exit = cancellation.race(self.command.wait_async()).await;
        let report = exit.map(|exit| Report::from_exit(&exit, "the program".as_ref()));
        to_fallible(report.map(|report| json!(report).to_string()))
    }

    #[napi]
    pub async fn send_signal(&self, signal: i32) -> Fallible<()> {
        to_fallible(self.command.signal_async(signal).await)
    }
}
