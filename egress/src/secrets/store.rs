//! The current values of a sandbox's secrets, which the helper revokes and replaces.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use hyper::header::HeaderValue;
use ravelin_proto::egress::{SecretRelease, SecretValues};
use ravelin_proto::error::{ProtocolError, SecretError};
use ravelin_proto::frame::Reader;
use ravelin_proto::limits::MAX_SECRET_BYTES;
use rustix::net::{Shutdown, shutdown};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::channel::Channel;
use crate::limits;
use crate::mask::Masker;

pub type Snapshot = Result<Arc<SecretValues>, SecretError>;

pub struct Store {
    updates: Channel,
    reader: Mutex<Reader>,
    state: watch::Sender<State>,
    /// Masks the current values and the retired ones.
    pub masker: Masker,
}

#[derive(Default)]
struct State {
    /// How many updates have been read.
    generation: u64,
    /// `None` from an update until its values arrive.
    snapshot: Option<Snapshot>,
}

impl Store {
    pub fn new(updates: OwnedFd) -> io::Result<Self> {
        Ok(Self {
            updates: Channel::new(updates)?,
            reader: Mutex::new(Reader::new(0).with_descriptors()),
            state: watch::Sender::default(),
            masker: Masker::new([]),
        })
    }

    /// Applies updates as they arrive. Returns when their stream closes.
    pub async fn receive_updates(&self) {
        self.updates.drain_until_closed(|| self.drain_updates()).await;
    }

    /// Returns the values of the latest update that the helper had sent before this call, or of a
    /// later one. It waits if they are still being unsealed.
    pub async fn get_values(&self) -> Snapshot {
        self.drain_updates();
        let mut receiver = self.state.subscribe();
        let state =
            timeout(limits::UNSEAL_TIMEOUT, receiver.wait_for(|state| state.snapshot.is_some()));
        let snapshot = state.await.ok().and_then(|state| state.ok()?.snapshot.clone());
        snapshot.unwrap_or(Err(SecretError::Timeout))
    }

    /// Returns false, with every value revoked, if the stream of updates is closed or malformed.
    fn drain_updates(&self) -> bool {
        let mut reader = self.reader.lock().expect("the lock is not poisoned");
        loop {
            let stream = match reader.poll(&self.updates) {
                Ok(None) => return true,
                Ok(Some(((), mut fds))) => fds.pop().ok_or(ProtocolError::TooManyDescriptors),
                Err(error) => Err(error),
            };
            let generation = self.state.borrow().generation + 1;
            let stream = match stream {
                Ok(stream) => stream,
                Err(error) => {
                    // This also wakes `receive_updates`, so that the client reconnects.
                    let _ = shutdown(&self.updates, Shutdown::Both);
                    let snapshot = Some(Err(SecretError::Receive(error)));
                    self.state.send_replace(State { generation, snapshot });
                    return false;
                }
            };
            self.state.send_replace(State { generation, snapshot: None });
            tokio::spawn(apply_update(stream, generation, self.state.clone(), self.masker.clone()));
        }
    }
}

/// Stores the values from `stream` in `state`, unless an update after `generation` has been read.
async fn apply_update(
    stream: OwnedFd,
    generation: u64,
    state: watch::Sender<State>,
    masker: Masker,
) {
    let snapshot = receive_values(stream).await;
    state.send_if_modified(|state| {
        let is_latest = state.generation == generation;
        if is_latest {
            // A value is masked before any request can carry it.
            if let Ok(values) = &snapshot {
                masker.set_values(values.values().flatten().map(Vec::as_slice));
            }
            state.snapshot = Some(snapshot);
        }
        is_latest
    });
}

async fn receive_values(stream: OwnedFd) -> Snapshot {
    let receive = async { Channel::new(stream)?.receive::<SecretRelease>().await };
    let (release, _) = receive.await.map_err(SecretError::Receive)?;
    let mut values = release.map_err(SecretError::Vault)?;
    for (name, entry) in &mut values {
        let Ok(value) = entry else { continue };
        *value = value.trim_ascii().to_vec();
        let has_valid_length = (1..=MAX_SECRET_BYTES).contains(&value.len());
        if !has_valid_length || HeaderValue::from_bytes(value).is_err() {
            *entry = Err(SecretError::InvalidValue(name.clone()));
        }
    }
    Ok(Arc::new(values))
}

/// Returns the value of the secret `name` in `snapshot`.
pub fn get_value<'a>(snapshot: &'a Snapshot, name: &str) -> Result<&'a [u8], SecretError> {
    match snapshot.as_ref().map_err(Clone::clone)?.get(name) {
        Some(value) => value.as_deref().map_err(Clone::clone),
        None => Err(SecretError::Receive(ProtocolError::Malformed)),
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    use ravelin_proto::frame;

    use super::*;

    /// Sends an update on `updates`, and returns the stream for its values.
    fn send_update(updates: &UnixStream) -> UnixStream {
        let (reader, writer) = UnixStream::pair().unwrap();
        frame::send(updates, &(), &[reader.as_fd()]).unwrap();
        writer
    }

    fn send_value(stream: UnixStream, value: &[u8]) {
        let values = [("A".to_owned(), Ok(value.to_vec()))].into();
        frame::send(stream, &SecretRelease::Ok(values), &[]).unwrap();
    }

    #[tokio::test]
    async fn latest_update_wins_and_a_closed_stream_revokes() {
        let (egress_end, updates) = UnixStream::pair().unwrap();
        let store = Store::new(egress_end.into()).unwrap();
        let get_current = async || get_value(&store.get_values().await, "A").ok().map(Vec::from);

        let superseded = send_update(&updates);
        send_value(send_update(&updates), b"dummy-new");
        assert_eq!(get_current().await.unwrap(), b"dummy-new");
        send_value(superseded, b"dummy-old");
        tokio::task::yield_now().await;
        assert_eq!(get_current().await.unwrap(), b"dummy-new");

        drop(send_update(&updates));
        assert_eq!(get_current().await, None);
        send_value(send_update(&updates), b"dummy-last");
        assert_eq!(get_current().await.unwrap(), b"dummy-last");
        drop(updates);
        assert_eq!(get_current().await, None);
    }
}
