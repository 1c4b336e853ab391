//! `ravelin overlay diff`, `apply` and `undo`.

mod conflicts;
mod crashes;
mod diff;
mod fixture;
mod lifecycle;
mod property;
mod rules;
