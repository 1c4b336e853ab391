//! The signed policy's file.
//!
//! | Bytes | Content |
//! |---|---|
//! | 8 | `RVPOLICY` |
//! | 2 | the format's version, little-endian |
//! | 32 | the owner's Ed25519 public key |
//! | any | the [`Policy`], in postcard |
//! | 64 | the owner's signature of everything before it |

mod version_1;

use ravelin_proto::frame;
use ravelin_proto::policy::Policy;
use ravelin_proto::status::PolicyId;
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};

use self::version_1::Convert;
use crate::sha256;

/// The maximum size of a signed policy.
pub const MAX_BYTES: usize = 1 << 20;
const MAGIC: &[u8] = b"RVPOLICY";
const VERSION: u16 = 2;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("it is not a signed policy: make one with `ravelin policy sign`")]
    BadMagic,
    #[error("it is over the limit of {MAX_BYTES} bytes for a signed policy")]
    TooLong,
    #[error("it is cut short: copy it again")]
    Truncated,
    #[error("it is in format {0} and this release reads formats 1 to {VERSION}: upgrade Ravelin")]
    Version(u16),
    #[error("its signature is wrong, so it was changed after signing: copy or sign it again")]
    Signature,
    #[error("it is signed by the key {found}, not by the owner's key {expected}")]
    Owner { expected: String, found: String },
    #[error("it is signed but holds no policy: sign it again with `ravelin policy sign`")]
    Malformed,
}

/// A policy with a valid signature. [`Self::owner`] identifies the signer.
#[derive(Clone, Debug)]
pub struct VerifiedPolicy {
    policy: Policy,
    owner: [u8; 32],
    digest: [u8; 32],
}

impl VerifiedPolicy {
    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// The owner's fingerprint: the SHA-256 of the public key. It is displayed in hex.
    pub fn owner(&self) -> [u8; 32] {
        self.owner
    }

    /// The SHA-256 of the signed bytes.
    pub fn digest(&self) -> [u8; 32] {
        self.digest
    }

    pub fn id(&self) -> PolicyId {
        let Policy { name, serial, .. } = &self.policy;
        PolicyId { name: name.clone(), serial: *serial, owner: hex::encode(self.owner) }
    }
}

/// Signs `policy` with `key`, and returns the file's contents. A policy that version 1 can express
/// is written in that version, so that machines with an older release accept it.
pub fn sign(policy: &Policy, key: &Ed25519KeyPair) -> Result<Vec<u8>, Error> {
    let create_header =
        |version: u16| [MAGIC, &version.to_le_bytes(), key.public_key().as_ref()].concat();
    let encoded = match version_1::try_downgrade(policy) {
        Some(downgraded) => postcard::to_extend(&downgraded, create_header(1)),
        None => postcard::to_extend(policy, create_header(VERSION)),
    };
    let mut file = encoded.expect("a policy is serializable");
    file.extend(key.sign(&file).as_ref());
    if file.len() > MAX_BYTES { Err(Error::TooLong) } else { Ok(file) }
}

/// Verifies the signature and the signer, and only then decodes. If `owner` is `None`, any signer
/// is accepted, which is safe only for a file that the user has chosen to trust.
pub fn verify(file: &[u8], owner: Option<&[u8; 32]>) -> Result<VerifiedPolicy, Error> {
    if file.len() > MAX_BYTES {
        return Err(Error::TooLong);
    }
    let rest = file.strip_prefix(MAGIC).ok_or(Error::BadMagic)?;
    let (version, rest) = rest.split_first_chunk().ok_or(Error::Truncated)?;
    let version = u16::from_le_bytes(*version);
    if !(1..=VERSION).contains(&version) {
        return Err(Error::Version(version));
    }
    let (key, rest) = rest.split_first_chunk::<32>().ok_or(Error::Truncated)?;
    let (body, signature) = rest.split_last_chunk::<64>().ok_or(Error::Truncated)?;
    let signed = &file[..file.len() - signature.len()];
    UnparsedPublicKey::new(&ED25519, key).verify(signed, signature).or(Err(Error::Signature))?;
    let signer = sha256(key);
    if let Some(owner) = owner.filter(|owner| **owner != signer) {
        return Err(Error::Owner { expected: hex::encode(owner), found: hex::encode(signer) });
    }
    let decoded = match version {
        1 => frame::decode::<version_1::Policy>(body).map(Convert::upgrade),
        _ => frame::decode::<Policy>(body),
    };
    let policy = decoded.or(Err(Error::Malformed))?;
    Ok(VerifiedPolicy { policy, owner: signer, digest: sha256(signed) })
}
