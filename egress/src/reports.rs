//! Routes denials and masking counts to the command that caused them.

use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::sync::{Mutex, MutexGuard};

use ravelin_proto::denial::Operation;
use ravelin_proto::egress::{CommandId, NetworkDenial};
use ravelin_proto::frame::Reader;
use ravelin_proto::limits::MAX_DENIALS;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{ioctl_fionread, write};
use rustix::net::{SendFlags, send};

use crate::channel::Channel;

pub struct Reports {
    /// A session's stream of command registrations.
    registrations: Option<Channel>,
    /// The sandbox's end of `State::sandbox`, kept only to detect that it has been read.
    sandbox_receiver: OwnedFd,
    state: Mutex<State>,
}

struct State {
    reader: Reader,
    sandbox: Sender,
    commands: HashMap<CommandId, Sender>,
}

struct Sender {
    denials: OwnedFd,
    masking_counter: OwnedFd,
    /// The operation and path of each denial that has been sent and not read.
    queued: HashSet<(Operation, String)>,
}

impl Sender {
    fn new(denials: OwnedFd, masking_counter: OwnedFd) -> Self {
        Self { denials, masking_counter, queued: HashSet::new() }
    }

    /// Queues `denial`, unless it is there already or the queue is full.
    fn send_denial(&mut self, denial: &NetworkDenial) {
        let key = (denial.operation, denial.target.clone());
        if self.queued.len() < MAX_DENIALS && self.queued.insert(key) {
            let bytes = postcard::to_stdvec(denial).expect("a denial is serializable");
            let _ = send(&self.denials, &bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }

    /// Whether the supervisor that reads this queue has exited.
    fn is_closed(&self) -> bool {
        let mut fds = [PollFd::new(&self.denials, PollFlags::empty())];
        poll(&mut fds, Some(&Timespec::default())) == Ok(1)
    }
}

impl Reports {
    /// `fds` are the sending and the receiving end of the denial queue, and the masking counter.
    pub fn new(fds: [OwnedFd; 3], registrations: Option<Channel>) -> Self {
        let [denials, sandbox_receiver, masking_counter] = fds;
        let state = State {
            reader: Reader::new(8).with_descriptors(),
            sandbox: Sender::new(denials, masking_counter),
            commands: HashMap::new(),
        };
        Self { registrations, sandbox_receiver, state: Mutex::new(state) }
    }

    /// Reads registrations as they arrive, so that the stream's buffer does not fill.
    pub async fn receive_registrations(&self) {
        if let Some(channel) = &self.registrations {
            channel.drain_until_closed(|| self.drain_registrations(&mut self.lock_state())).await;
        }
    }

    fn lock_state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("the lock is not poisoned")
    }

    /// Returns false if no more can arrive. A command is registered before it starts, so after
    /// this call `state.commands` has every command that has caused an event.
    fn drain_registrations(&self, state: &mut State) -> bool {
        let Some(channel) = &self.registrations else { return false };
        loop {
            match state.reader.poll(channel) {
                Ok(Some((command_id, fds))) => {
                    state.commands.retain(|_, sender| !sender.is_closed());
                    if let Ok([denials, masking_counter]) = <[OwnedFd; 2]>::try_from(fds) {
                        state.commands.insert(command_id, Sender::new(denials, masking_counter));
                    }
                }
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
    }

    pub fn add_denial(&self, command_id: CommandId, mut denial: NetworkDenial) {
        let mut state = self.lock_state();
        self.drain_registrations(&mut state);
        if let Some(sender) = state.commands.get_mut(&command_id) {
            return sender.send_denial(&denial);
        }
        denial.is_session_wide = self.registrations.is_some();
        state.commands.retain(|_, sender| !sender.is_closed());
        if command_id == CommandId::NONE && !state.commands.is_empty() {
            return state.commands.values_mut().for_each(|sender| sender.send_denial(&denial));
        }
        // The next command to exit reads this queue.
        if ioctl_fionread(&self.sandbox_receiver) == Ok(0) {
            state.sandbox.queued.clear();
        }
        state.sandbox.send_denial(&denial);
    }

    pub fn add_maskings(&self, command_id: CommandId, count: u64) {
        let mut state = self.lock_state();
        self.drain_registrations(&mut state);
        let sender = state.commands.get(&command_id).unwrap_or(&state.sandbox);
        let _ = write(&sender.masking_counter, &count.to_ne_bytes());
    }
}
