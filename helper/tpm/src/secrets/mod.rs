//! Secrets, sealed to this TPM and this enrollment.

mod store;
mod value;
mod vault;

use std::collections::BTreeSet;
use std::path::PathBuf;

use ravelin_proto::egress::{SecretRelease, SecretValues};
use ravelin_proto::error::SecretError;
use ravelin_proto::frame;
use ravelin_proto::limits::MAX_SECRET_BYTES;
use ravelin_proto::status::Trust;
use ravelin_proto::text::escape_control_characters;
use ravelin_tpm_protocol::FileId;
pub use value::read_value;
use vault::{EncryptedVault, Format, Vault};
use zeroize::Zeroizing;

use crate::monitor::Monitor;
use crate::tpm::Tpm;
use crate::trust::record::{Record, RecordCopies};

const MAX_NAME_BYTES: usize = 64;
const MAX_SECRETS: usize = 256;
const MAX_VAULT_BYTES: usize = MAX_SECRETS * (MAX_NAME_BYTES + MAX_SECRET_BYTES + 8) + 1024;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "a secret's name is up to {MAX_NAME_BYTES} letters, digits, dots, dashes and underscores. \
         Its value goes on standard input"
    )]
    InvalidName,
    #[error(transparent)]
    InvalidValue(#[from] value::Error),
    #[error("a machine holds at most {MAX_SECRETS} secrets: remove one")]
    TooMany,
    #[error("no secret {0:?} is sealed: see ravelin-helper secret list")]
    NothingToRemove(String),
    #[error("this machine has sealed secrets ({0})")]
    NotEmpty(usize),
    /// A file that was moved away could be restored, so its absence must not mean "no secrets".
    #[error("{} is missing. Put it back, or void it with ravelin-helper secret add", .0.display())]
    VaultMissing(PathBuf),
    #[error(
        "{}: {source}. Put the right file back, or delete it and add each secret again",
        path.display()
    )]
    InvalidVault { path: PathBuf, source: vault::Error },
}

/// Opens the vault once, and sends each of `recipients` the values that it names, or for each name
/// the reason that it has none. The values go directly to egress, and never to the monitor.
pub fn release_secrets(
    monitor: &Monitor,
    tpm: &mut Tpm,
    trust: &Trust,
    recipients: &[BTreeSet<String>],
) -> Result<(), crate::Error> {
    let record = RecordCopies::read(tpm)?.get_matching(trust)?;
    let vault = open_existing_vault(monitor, tpm, &record)?;
    let get_value = |name: &String| {
        if !trust.allows.secrets.iter().any(|rule| rule.name == *name) {
            return Err(SecretError::NotAllowed { kind: trust.kind.clone(), name: name.clone() });
        }
        vault.values.get(name).cloned().ok_or_else(|| SecretError::NotSealed(name.clone()))
    };
    for (index, names) in recipients.iter().enumerate() {
        let build_entry = |name: &String| (name.clone(), get_value(name));
        let values: SecretValues = names.iter().map(build_entry).collect();
        let bytes = Zeroizing::new(frame::encode(&SecretRelease::Ok(values)));
        // A recipient that has disconnected must not fail the others.
        if let Ok(socket) = monitor.open_file(FileId::Recipient(index)) {
            let _ = frame::send_encoded(socket, &bytes, &[]);
        }
    }
    Ok(())
}

pub fn add_secret(
    monitor: &Monitor,
    tpm: &mut Tpm,
    name: &str,
    value: Vec<u8>,
) -> Result<String, crate::Error> {
    let is_name_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.bytes().all(is_name_byte) {
        return Err(Error::InvalidName.into());
    }
    store::update_vault(monitor, tpm, |vault, is_missing| {
        match vault.values.insert(name.to_owned(), value) {
            _ if is_missing => {
                Ok(format!("Sealed {name}. The file was missing, so all others are void.\n"))
            }
            Some(_) => Ok(format!("Replaced {name}.\n")),
            None if vault.values.len() <= MAX_SECRETS => Ok(format!("Sealed {name}.\n")),
            None => Err(Error::TooMany),
        }
    })
}

pub fn remove_secret(monitor: &Monitor, tpm: &mut Tpm, name: &str) -> Result<String, crate::Error> {
    store::update_vault(monitor, tpm, |vault, is_missing| match vault.values.remove(name) {
        _ if is_missing => Err(build_missing_error(monitor)),
        Some(_) => Ok(format!("Removed {name}.\n")),
        None => Err(Error::NothingToRemove(name.to_owned())),
    })
}

pub fn list_names(monitor: &Monitor, tpm: &mut Tpm) -> Result<Vec<String>, crate::Error> {
    let copies = RecordCopies::read(tpm)?;
    let record = store::get_checked_record(tpm, &copies)?;
    Ok(open_existing_vault(monitor, tpm, &record)?.values.keys().cloned().collect())
}

/// Fails if erasing the record would lose a secret, or if the vault cannot be opened to find out.
pub fn check_none_stored(monitor: &Monitor, tpm: &mut Tpm) -> Result<(), crate::Error> {
    let record = RecordCopies::read(tpm)?.get_newest();
    let Some(record) = record.filter(|record| record.min_vault_generation > 0) else {
        return Ok(());
    };
    // A clone has no secret to lose: it cannot open the vault.
    if record.check_key(&tpm.get_attestation_key_name()?).is_err() {
        return Ok(());
    }
    match open_existing_vault(monitor, tpm, &record)?.values.len() {
        0 => Ok(()),
        count => Err(Error::NotEmpty(count).into()),
    }
}

/// Rewrites a vault of version 1 in the current format, and completes an interrupted change, so
/// that the record keeps no salt of an older file. A failure is logged: the vault still opens.
pub fn migrate_vault(monitor: &Monitor, tpm: &mut Tpm) {
    if let Err(error) = try_migrate_vault(monitor, tpm) {
        let reason = escape_control_characters(error);
        eprintln!("ravelin-helper: cannot migrate the secrets to format 2: {reason}");
    }
}

fn try_migrate_vault(monitor: &Monitor, tpm: &mut Tpm) -> Result<(), crate::Error> {
    // An unreadable file is reported to whoever requests a secret.
    let Ok(Some(file)) = store::read_file(monitor) else { return Ok(()) };
    let Ok(EncryptedVault { format, .. }) = EncryptedVault::parse(&file) else { return Ok(()) };
    let record = RecordCopies::read(tpm)?.get_newest();
    let Some(record) = record.filter(|record| record.min_vault_generation > 0) else {
        return Ok(());
    };
    if matches!(format, Format::V2 { generation } if generation <= record.min_vault_generation) {
        return Ok(());
    }
    // On a full or read-only disk this fails first, so repeated attempts do not wear the TPM's NV.
    monitor.replace_file(tpm, FileId::Vault, &file)?;
    monitor.extend_timeout();
    tpm.unload_keys()?;
    store::update_vault(monitor, tpm, |_, is_missing| match is_missing {
        true => Err(build_missing_error(monitor)),
        false => Ok(()),
    })
}

fn open_existing_vault(
    monitor: &Monitor,
    tpm: &mut Tpm,
    record: &Record,
) -> Result<Vault, crate::Error> {
    Ok(store::open_vault(monitor, tpm, record)?.ok_or_else(|| build_missing_error(monitor))?.vault)
}

fn build_missing_error(monitor: &Monitor) -> Error {
    Error::VaultMissing(monitor.paths.vault.clone())
}
