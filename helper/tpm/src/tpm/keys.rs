//! TPM keys and sealing. No key is made persistent, since a TPM always derives the same primary key
//! from the same template. Changing a template therefore invalidates every enrollment.

use ravelin_evidence::key::PublicArea;
use serde::{Deserialize, Serialize};
use tss_esapi::handles::KeyHandle;
use tss_esapi::interface_types::resource_handles::Hierarchy;
use tss_esapi::structures::Public;
use tss_esapi::traits::{Marshall, UnMarshall};
use zeroize::Zeroizing;

use super::{Error, Tpm, add_step};

/// The TPMT_PUBLIC of Ravelin's attestation key. With noDA it works during a lockout, and a power
/// cut after its use does not count towards one.
const ATTESTATION_KEY: &[&[u8]] = &[
    b"\x00\x23\x00\x0b",         // ECC, named by SHA-256
    b"\x00\x05\x04\x72\x00\x00", // fixed, generated in the TPM, password, noDA, restricted, sign; no policy
    b"\x00\x10\x00\x18\x00\x0b", // no cipher; ECDSA with SHA-256
    b"\x00\x03\x00\x10",         // P-256; no derivation
    b"\x00\x07ravelin\x00\x00",  // distinguishes it from other programs' keys
];
/// The TPMT_PUBLIC of the parent of sealed data, without its 32-byte salt.
const SEALING_KEY: &[&[u8]] = &[
    b"\x00\x23\x00\x0b",                 // ECC, named by SHA-256
    b"\x00\x03\x04\x72\x00\x00",         // as above, but decrypt for sign
    b"\x00\x06\x00\x80\x00\x43\x00\x10", // AES-128 in CFB mode; no scheme
    b"\x00\x03\x00\x10\x00\x20",         // P-256; no derivation; 32 bytes follow
];
/// Sealed data: a keyed hash named by SHA-256; fixed, password, noDA; no policy or scheme.
const SEALED_DATA: &[u8] = b"\x00\x08\x00\x0b\x00\x00\x04\x52\x00\x00\x00\x10\x00\x00";

/// A key that is loaded until [`Tpm::unload_keys`], or until the TPM is closed.
pub struct Key {
    pub(super) handle: KeyHandle,
    /// Its TPMT_PUBLIC.
    pub public: Vec<u8>,
    /// Its Name, computed from `public`.
    pub name: Vec<u8>,
}

/// Data that only the TPM which sealed it can open.
#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub struct Sealed {
    pub public: Vec<u8>,
    pub private: Vec<u8>,
}

/// The hierarchy whose seed a sealing key is derived from. Clearing the TPM invalidates the sealed
/// data of both.
#[derive(Clone, Copy)]
pub enum SealingHierarchy {
    /// For unsealing old data only: a VM made from an Azure snapshot keeps this seed.
    Owner,
    /// A clone gets a new seed.
    Endorsement,
}

impl Tpm {
    pub fn load_attestation_key(&mut self) -> Result<Key, Error> {
        self.create_primary_key(&ATTESTATION_KEY.concat())
    }

    /// Returns the attestation key's name, and leaves no key loaded.
    pub fn get_attestation_key_name(&mut self) -> Result<Vec<u8>, Error> {
        let key = self.load_attestation_key()?;
        self.unload_keys()?;
        Ok(key.name)
    }

    /// Loads the primary key that the endorsement hierarchy derives from the TPMT_PUBLIC
    /// `template`.
    pub fn create_primary_key(&mut self, template: &[u8]) -> Result<Key, Error> {
        let created = self.run_authorized("create a key", |context| {
            let template = Public::unmarshall(template)?;
            context.create_primary(Hierarchy::Endorsement, template, None, None, None, None)
        })?;
        self.loaded_keys.push(created.key_handle);
        self.describe_key(created.key_handle, &created.out_public)
    }

    pub fn find_persistent_key(&mut self, number: u32) -> Result<Option<Key>, Error> {
        let Some(handle) = self.find_handle(number)?.map(KeyHandle::from) else { return Ok(None) };
        let (public, ..) = self.context.read_public(handle).map_err(add_step("describe a key"))?;
        self.describe_key(handle, &public).map(Some)
    }

    fn describe_key(&mut self, handle: KeyHandle, public: &Public) -> Result<Key, Error> {
        let public = public.marshall().map_err(add_step("describe a key"))?;
        let name = PublicArea::parse(&public)?.name;
        // libtss2 encrypts a session's salt to its own copy of the key, which must be this one.
        if self.context.tr_get_name(handle.into()).map_err(add_step("name a key"))?.value() != name
        {
            return Err(Error::InvalidResponse("two different names for one key"));
        }
        Ok(Key { handle, public, name })
    }

    /// Seals up to 128 bytes to this TPM's endorsement seed and `salt`.
    pub fn seal(&mut self, salt: &[u8; 32], data: &[u8]) -> Result<Sealed, Error> {
        let parent = self.create_sealing_key(SealingHierarchy::Endorsement, salt)?;
        self.run_authorized("seal", |context| {
            let template = Public::unmarshall(SEALED_DATA)?;
            let created =
                context.create(parent, template, None, Some(data.try_into()?), None, None)?;
            context.flush_context(parent.into())?;
            Ok(Sealed {
                public: created.out_public.marshall()?,
                private: created.out_private.to_vec(),
            })
        })
    }

    /// Returns `None` unless this TPM created `sealed` with `salt`. Sealed data cannot be forged,
    /// since only the TPM has the key that authenticates it.
    pub fn unseal(
        &mut self,
        hierarchy: SealingHierarchy,
        salt: &[u8; 32],
        sealed: &Sealed,
    ) -> Result<Option<Zeroizing<Vec<u8>>>, Error> {
        // A config writer's bytes do not reach libtss2's decoder: only a digest may vary.
        let expected_prefix = [&SEALED_DATA[..SEALED_DATA.len() - 1], &[32]].concat();
        if sealed.public.strip_prefix(&expected_prefix[..]).is_none_or(|digest| digest.len() != 32)
        {
            return Ok(None);
        }
        let Ok(private) = sealed.private[..].try_into() else { return Ok(None) };
        let parent = self.create_sealing_key(hierarchy, salt)?;
        self.run_authorized("unseal", |context| {
            let loaded = context.load(parent, private, Public::unmarshall(&sealed.public)?);
            context.flush_context(parent.into())?;
            match loaded {
                Ok(loaded) => {
                    let data = Zeroizing::new(context.unseal(loaded.into())?.to_vec());
                    context.flush_context(loaded.into()).map(|()| Some(data))
                }
                Err(error) if super::is_parameter_error(error) => Ok(None),
                Err(error) => Err(error),
            }
        })
    }

    fn create_sealing_key(
        &mut self,
        hierarchy: SealingHierarchy,
        salt: &[u8; 32],
    ) -> Result<KeyHandle, Error> {
        let hierarchy = match hierarchy {
            SealingHierarchy::Owner => Hierarchy::Owner,
            SealingHierarchy::Endorsement => Hierarchy::Endorsement,
        };
        self.run_authorized("create the sealing key", |context| {
            let template =
                Public::unmarshall(&[&SEALING_KEY.concat(), &salt[..], &[0, 0]].concat())?;
            Ok(context.create_primary(hierarchy, template, None, None, None, None)?.key_handle)
        })
    }
}
