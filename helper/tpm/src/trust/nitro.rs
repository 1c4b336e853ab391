//! AWS's attestation document. The request and the reply pass through an NV index, which a
//! command of AWS's own reads and overwrites.

use ciborium::{Value, cbor};
use tss_esapi::constants::response_code::Tss2ResponseCodeKind as Code;

use crate::monitor::Monitor;
use crate::tpm::{self, Index, Layout, Tpm};

const COMMAND: u32 = 0x2000_0001;
/// Next to the record's indices.
const MAILBOX_INDEX: u32 = 0x0180_5258;
/// AUTHWRITE, AUTHREAD and NO_DA, with 5 KiB for the document and space for the nonce, as AWS's
/// tool defines it. Without NO_DA each unclean stop after a use counts towards lockout.
const LAYOUT: Layout = Layout { attributes: 0x0204_0004, size: (5 << 10) + NONCE_SIZE };
/// What release 0.1.0 defined, and left behind if it was killed.
const LEGACY_LAYOUT: Layout = Layout { attributes: 0x0004_0004, size: 8192 };
const NONCE_SIZE: usize = 32;
const TPM_RC_COMMAND_CODE: u32 = 0x143;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Tpm(#[from] tpm::Error),
    #[error("this is not an EC2 instance with NitroTPM")]
    NotNitro,
    #[error("this instance type's NitroTPM does not support attestation: choose another type")]
    UnsupportedInstanceType,
    #[error("the NitroTPM's response is not CBOR")]
    MalformedResponse,
    #[error("the NitroTPM returned the error {0:?}")]
    Rejected(String),
}

/// Whether the TPM reports itself as a NitroTPM. That is only a hint.
pub fn is_nitro(tpm: &mut Tpm) -> Result<bool, tpm::Error> {
    let [manufacturer, model] = tpm.get_vendor_ids()?;
    Ok(manufacturer == *b"AMZN" || model == *b"Nitr")
}

pub fn request_document(
    monitor: &Monitor,
    tpm: &mut Tpm,
    nonce: &[u8; NONCE_SIZE],
) -> Result<Vec<u8>, Error> {
    let result = open_mailbox(tpm).map_err(Error::from).and_then(|mailbox| {
        let document = send_request(monitor, tpm, &mailbox, nonce);
        let removed = tpm.undefine(mailbox);
        document.and_then(|document| Ok(removed.map(|()| document)?))
    });
    match result {
        Err(Error::Tpm(error)) if is_unsupported(&error) => {
            Err(if is_nitro(tpm)? { Error::UnsupportedInstanceType } else { Error::NotNitro })
        }
        result => result,
    }
}

/// Defines the mailbox index, or reuses the one that a killed process left.
fn open_mailbox(tpm: &mut Tpm) -> Result<Index, tpm::Error> {
    match tpm.find_index(MAILBOX_INDEX)? {
        Some(index) if index.has_layout(LAYOUT) => return Ok(index),
        Some(index) if index.has_layout(LEGACY_LAYOUT) => tpm.undefine(index)?,
        _ => {}
    }
    tpm.define(MAILBOX_INDEX, LAYOUT)
}

/// Whether `error` means that the TPM has no index as large as the mailbox, or lacks [`COMMAND`].
fn is_unsupported(error: &tpm::Error) -> bool {
    error.has_code(Code::Size)
        || matches!(error, tpm::Error::RawCommand { response: TPM_RC_COMMAND_CODE, .. })
}

fn send_request(
    monitor: &Monitor,
    tpm: &mut Tpm,
    mailbox: &Index,
    nonce: &[u8],
) -> Result<Vec<u8>, Error> {
    let nonce = Value::from(nonce);
    let request =
        cbor!({ "Attestation" => { "user_data" => null, "nonce" => nonce, "public_key" => null } });
    let mut bytes = Vec::new();
    ciborium::into_writer(&request.expect("it is a constant"), &mut bytes).expect("it fits a Vec");
    tpm.write(mailbox, &bytes)?;
    tpm.send_vendor_command(monitor, COMMAND, mailbox)?;
    let reply = tpm.read_contents(MAILBOX_INDEX)?.unwrap_or_default();
    let reply: Value = ciborium::from_reader(&reply[..]).map_err(|_| Error::MalformedResponse)?;
    let document =
        find_field(&reply, "Attestation").and_then(|inner| find_field(inner, "document"));
    let message = find_field(&reply, "Error").and_then(Value::as_text).unwrap_or_default();
    document.and_then(Value::as_bytes).cloned().ok_or_else(|| Error::Rejected(message.to_owned()))
}

fn find_field<'a>(map: &'a Value, name: &str) -> Option<&'a Value> {
    map.as_map()?.iter().find(|(key, _)| key.as_text() == Some(name)).map(|(_, value)| value)
}
