//! Finds sessions by name, and remembers why recent ones terminated.

use std::collections::{HashMap, VecDeque};

use ravelin_proto::error::{SessionError, TerminationReason};
use ravelin_proto::limits::MAX_TERMINATED_SESSIONS_PER_CALLER;
use ravelin_proto::message::Listing;

use super::reactor::Id;
use super::worker::{Session, Worker};

/// Each uid's most recently terminated sessions, newest first, by name and with the reason.
#[derive(Default)]
pub struct SessionHistory(HashMap<u32, VecDeque<(String, TerminationReason)>>);

impl SessionHistory {
    pub fn record(&mut self, uid: u32, name: String, reason: TerminationReason) {
        let sessions = self.0.entry(uid).or_default();
        sessions.truncate(MAX_TERMINATED_SESSIONS_PER_CALLER - 1);
        sessions.push_front((name, reason));
    }
}

/// One caller's sessions.
pub struct Sessions<'a> {
    pub uid: u32,
    pub workers: &'a HashMap<Id, Worker>,
    pub history: &'a SessionHistory,
}

impl Sessions<'_> {
    fn iter(&self) -> impl Iterator<Item = (Id, &Worker, &Session)> {
        let workers = self.workers.iter().filter(|(_, worker)| worker.caller.uid == self.uid);
        workers.filter_map(|(id, worker)| Some((*id, worker, worker.get_session()?)))
    }

    pub fn list_starting(&self) -> Vec<Id> {
        self.iter()
            .filter(|(_, worker, _)| worker.get_summary().is_none())
            .map(|(id, ..)| id)
            .collect()
    }

    pub fn list_running(&self) -> Vec<Listing> {
        let running = self.iter().filter(|(_, worker, _)| {
            worker.termination.is_none() && worker.get_summary().is_some()
        });
        let mut listings = Vec::from_iter(running.map(|(_, worker, session)| Listing {
            name: session.name.clone(),
            age: session.created_at.elapsed(),
            commands: worker.connection_ids.len() as u32,
        }));
        listings.sort_by(|first, second| first.name.cmp(&second.name));
        listings
    }

    /// Returns the worker of the live session `name`.
    pub fn find_worker(&self, name: &str) -> Result<Id, SessionError> {
        let mut history = self.history.0.get(&self.uid).into_iter().flatten();
        let mut reason = history.find(|(past_name, _)| past_name == name).map(|(_, reason)| reason);
        for (id, worker, _) in self.iter().filter(|(.., session)| session.name == name) {
            reason = worker.get_kill_reason();
            if reason.is_none() {
                return Ok(id);
            }
        }
        Err(match reason {
            Some(reason) => {
                SessionError::Terminated { name: name.into(), reason: reason.clone().into() }
            }
            None => SessionError::NotFound(name.into()),
        })
    }
}
