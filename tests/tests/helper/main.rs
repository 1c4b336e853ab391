//! The helper as a server: against clients that misbehave, under faults, and under load.

mod client;
mod frames;
mod journal;
mod load;
mod ordering;
mod policy_limits;
mod reload;
mod setup;
mod starvation;
