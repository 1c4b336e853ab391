//! Opens and replaces the vault's file, in step with the TPM's record.
//!
//! Each new file is sealed with the next salt, a hash of the record's, which then replaces it in
//! the record. So no older file can be unsealed with what the TPM stores. That is what protects a
//! retained file of version 1, whose parent key a clone of the TPM can still derive.

use ravelin_evidence::sha256;
use ravelin_tpm_protocol::FileId;
use zeroize::Zeroizing;

use super::vault::{self, EncryptedVault, Format, Vault};
use crate::Error;
use crate::monitor::Monitor;
use crate::tpm::{SealingHierarchy, Tpm};
use crate::trust::generate_random;
use crate::trust::record::{self, Record, RecordCopies};

/// A vault, and the salt that its file is sealed with.
pub struct OpenedVault {
    pub vault: Vault,
    salt: [u8; 32],
}

/// Reads the vault's file, or returns `None` if it is missing.
pub fn read_file(monitor: &Monitor) -> Result<Option<Vec<u8>>, Error> {
    monitor.read_file(FileId::Vault, super::MAX_VAULT_BYTES)
}

/// Returns the newest record in `copies`, unless `tpm` is a clone of the TPM that was enrolled.
pub fn get_checked_record(tpm: &mut Tpm, copies: &RecordCopies) -> Result<Record, Error> {
    let record = copies.get_newest().ok_or(record::Error::NotEnrolled)?;
    record.check_key(&tpm.get_attestation_key_name()?)?;
    Ok(record)
}

/// Decrypts the vault, or returns `None` if its file is missing.
pub fn open_vault(
    monitor: &Monitor,
    tpm: &mut Tpm,
    record: &Record,
) -> Result<Option<OpenedVault>, Error> {
    // Until this enrollment has sealed something, a file can only be left over from another.
    if record.min_vault_generation == 0 {
        return Ok(Some(OpenedVault { vault: Vault::default(), salt: record.salt }));
    }
    let Some(file) = read_file(monitor)? else { return Ok(None) };
    let reject = |source| super::Error::InvalidVault { path: monitor.paths.vault.clone(), source };
    let encrypted = EncryptedVault::parse(&file).map_err(reject)?;
    let mut salts = vec![record.salt];
    let (hierarchy, unseal_error) = match encrypted.format {
        Format::V1 => (SealingHierarchy::Owner, vault::Error::ForeignOrMigrated),
        Format::V2 { generation } if generation < record.min_vault_generation => {
            return Err(reject(vault::Error::RolledBack).into());
        }
        Format::V2 { generation } => {
            // A change that was interrupted leaves the file one salt ahead of the record.
            salts.extend(
                (generation > record.min_vault_generation).then(|| derive_next_salt(&record.salt)),
            );
            (SealingHierarchy::Endorsement, vault::Error::Foreign)
        }
    };
    for salt in salts {
        let Some(key) = tpm.unseal(hierarchy, &salt, encrypted.get_sealed_key())? else { continue };
        return match encrypted.decrypt(&key) {
            Some(vault) if vault.generation >= record.min_vault_generation => {
                Ok(Some(OpenedVault { vault, salt }))
            }
            Some(_) => Err(reject(vault::Error::RolledBack).into()),
            None => Err(reject(unseal_error).into()),
        };
    }
    Err(reject(unseal_error).into())
}

/// Applies `edit` to the vault and stores the result in the current format. `edit` also receives
/// whether the file was missing, in which case it starts from an empty vault.
pub fn update_vault<T>(
    monitor: &Monitor,
    tpm: &mut Tpm,
    edit: impl FnOnce(&mut Vault, bool) -> Result<T, super::Error>,
) -> Result<T, Error> {
    let copies = RecordCopies::read(tpm)?;
    let mut record = get_checked_record(tpm, &copies)?;
    let opened = open_vault(monitor, tpm, &record)?;
    let is_missing = opened.is_none();
    let OpenedVault { mut vault, salt } =
        opened.unwrap_or(OpenedVault { vault: Vault::default(), salt: record.salt });
    // This also completes an interrupted change, even if `edit` then finds nothing to do.
    record.salt = salt;
    record.min_vault_generation = record.min_vault_generation.max(vault.generation);
    record.max_started_generation += 1;
    copies.store(tpm, &record)?;

    let result = edit(&mut vault, is_missing)?;
    vault.generation = record.max_started_generation;
    record.min_vault_generation = record.max_started_generation;
    record.salt = derive_next_salt(&record.salt);
    let key = Zeroizing::new(generate_random()?);
    let file = vault.encrypt(&key, tpm.seal(&record.salt, &*key)?);
    // The file first: one that is ahead of the record opens, and one that is behind it never does.
    monitor.replace_file(tpm, FileId::Vault, &file)?;
    RecordCopies::read(tpm)?.store(tpm, &record)?;
    Ok(result)
}

fn derive_next_salt(salt: &[u8; 32]) -> [u8; 32] {
    sha256(&[b"ravelin next salt", &salt[..]].concat())
}
