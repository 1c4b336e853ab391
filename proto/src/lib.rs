//! The types that cross a socket or are stored, with their framing and limits.

#![forbid(unsafe_code)]

pub mod denial;
pub mod egress;
pub mod enforcement;
pub mod error;
pub mod files;
pub mod frame;
pub mod image;
pub mod limits;
pub mod message;
pub mod name;
pub mod net;
pub mod outcome;
pub mod overlay;
pub mod pattern;
pub mod policy;
pub mod publish;
pub mod request;
pub mod session;
pub mod status;
pub mod text;
pub mod wire_path;
pub mod worker;
