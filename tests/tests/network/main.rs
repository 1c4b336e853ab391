//! Hostname rules and secrets, through `ravelin run`, with real clients against local servers.

mod additions;
mod addresses;
mod caller_limits;
mod caller_secrets;
mod clients;
mod connections;
mod hostnames;
mod images;
mod internet;
mod ports;
mod protocols;
mod recovery;
mod rotation;
mod secrets;
mod sessions;
mod synthetic_addresses;
