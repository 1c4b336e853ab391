//! The rules that have been added to a running session.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use ravelin_proto::error::{EgressError, InvalidRequest, OpenError, RequestError, SessionError};
use ravelin_proto::limits::{MAX_PUBLISHED_PORTS, MAX_RULES};
use ravelin_proto::net::{NetRule, Target};
use ravelin_proto::publish::PublishRule;
use ravelin_proto::session::Addition;
use rustix::fs::{MemfdFlags, memfd_create};

use super::EgressClient;

/// A file that the init appends to, and that the supervisors which it has already forked can read.
#[derive(Debug)]
pub struct AdditionLog(File);

impl AdditionLog {
    pub fn new() -> io::Result<Self> {
        Ok(Self(memfd_create("ravelin-additions", MemfdFlags::CLOEXEC)?.into()))
    }

    fn append(&self, addition: &Addition) -> io::Result<()> {
        let bytes = postcard::to_extend(addition, Vec::new()).map_err(io::Error::other)?;
        self.0.write_all_at(&bytes, self.0.metadata()?.len())
    }

    fn read_all(&self) -> Vec<Addition> {
        let mut bytes = vec![0; self.0.metadata().map_or(0, |metadata| metadata.len() as usize)];
        let mut rest = self.0.read_exact_at(&mut bytes, 0).map_or(&[][..], |()| &bytes);
        let take_addition = || {
            let addition;
            (addition, rest) = postcard::take_from_bytes(rest).ok()?;
            Some(addition)
        };
        std::iter::from_fn(take_addition).collect()
    }
}

impl AsFd for AdditionLog {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl EgressClient {
    fn list_additions(&self) -> Vec<Addition> {
        self.additions.as_ref().map(AdditionLog::read_all).unwrap_or_default()
    }

    pub(crate) fn list_added_rules(&self) -> Vec<NetRule> {
        let to_rule = |addition| if let Addition::Net(rule) = addition { Some(rule) } else { None };
        self.list_additions().into_iter().filter_map(to_rule).collect()
    }

    /// Lists the published ports, each with the host's port that it is bound to.
    pub fn list_ports(&self) -> Vec<PublishRule> {
        let to_port =
            |addition| if let Addition::Port(port) = addition { Some(port) } else { None };
        let added_ports = self.list_additions().into_iter().filter_map(to_port);
        self.ports.iter().copied().chain(added_ports).collect()
    }

    /// Applies an authorized `addition`, and returns it with its host port as bound. Only a
    /// session's init may call this.
    pub fn add_rule(
        &self,
        addition: Addition,
        free_ports: Option<Vec<u16>>,
    ) -> Result<Addition, RequestError> {
        let log = self.additions.as_ref().ok_or(SessionError::NoEgress)?;
        match &addition {
            Addition::Net(rule) if rule.target == Target::Host => {
                return Err(SessionError::HostNetworkAddition.into());
            }
            Addition::Net(rule) => {
                let rules = [self.rules.clone(), self.list_added_rules()].concat();
                if rules.contains(rule) {
                    return Ok(addition);
                } else if rules.len() >= MAX_RULES {
                    return Err(InvalidRequest::TooManyRules.into());
                }
            }
            Addition::Port(rule) => {
                let ports = self.list_ports();
                let is_equivalent = |existing: &&PublishRule| {
                    *rule == **existing || *rule == PublishRule { host_port: 0, ..**existing }
                };
                if let Some(existing) = ports.iter().find(is_equivalent) {
                    return Ok(Addition::Port(*existing));
                } else if ports.len() >= MAX_PUBLISHED_PORTS {
                    return Err(EgressError::from(OpenError::InvalidPorts).into());
                }
            }
        }
        let added = self.service.send_addition(addition, free_ports)?;
        // The rule is in force, so the helper must be notified whether or not this succeeds.
        let _ = log.append(&added);
        Ok(added)
    }
}
