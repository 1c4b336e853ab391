//! Pure verification of TPM quotes, event logs, certificates and signatures.
//!
//! `ravelin-tpm` collects an [`Evidence`]. It and `ravelin verify` both check it with [`appraise`].

#![forbid(unsafe_code)]

mod appraise;
mod bank;
pub mod boot;
mod bundle;
pub mod cert;
pub mod chain;
mod error;
pub mod key;
pub mod log;
pub mod platform;
pub mod policy;
pub mod quote;
mod reader;
pub mod requires;
pub mod roots;

pub use appraise::{Appraisal, Expected, appraise, check_quote};
pub use bank::{Bank, Pcrs, sha256};
pub use bundle::{Evidence, Statement};
pub use error::VerificationError;
