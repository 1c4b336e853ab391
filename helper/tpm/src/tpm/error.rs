//! Errors of the TPM and its transport, and which of them are transient.

use std::io;
use std::path::PathBuf;

use tss_esapi::constants::response_code::{Tss2ResponseCode, Tss2ResponseCodeKind as Code};

/// The base error numbers of libtss2's own layers that mean a transport failure: GENERAL_FAILURE,
/// INSUFFICIENT_BUFFER, NO_CONNECTION, TRY_AGAIN, IO_ERROR, MALFORMED_RESPONSE and
/// INSUFFICIENT_RESPONSE.
const TSS_IO_ERRORS: [u32; 7] = [1, 6, 8, 9, 10, 17, 19];
/// Set in a format-one response code, which blames a handle, a session or a parameter.
const FORMAT_ONE: u32 = 0x80;
/// Set in a warning: the command was valid, but the TPM could not run it at this time.
const WARNING: u32 = 0x900;
const TPM_RC_LOCKOUT: u32 = 0x921;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no TPM at {}: {source}: {hint}", path.display())]
    Open { path: PathBuf, source: io::Error, hint: &'static str },
    #[error("cannot lock the TPM: {0}")]
    Lock(rustix::io::Errno),
    #[error("the TPM did not {step}{}", describe_cause(*source))]
    Command { step: String, source: tss_esapi::Error },
    #[error("the TPM refused command {command:#x} with response code {response:#x}")]
    RawCommand { command: u32, response: u32 },
    #[error("the TPM did not receive command {command:#x}: {source}")]
    RawTransport { command: u32, source: io::Error },
    #[error("the TPM returned {0}")]
    InvalidResponse(&'static str),
    #[error(transparent)]
    InvalidKey(#[from] ravelin_evidence::VerificationError),
}

impl Error {
    /// Whether the TPM was absent, busy, in lockout or unreachable, so that a retry may succeed.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Open { .. } | Self::Lock(_) | Self::RawTransport { .. } => true,
            Self::Command { source, .. } => {
                get_response_code(*source).is_some_and(is_transient_code)
            }
            Self::RawCommand { response, .. } => is_transient_code(*response),
            Self::InvalidResponse(_) | Self::InvalidKey(_) => false,
        }
    }

    /// Whether the TPM itself failed a libtss2 command with the response code `expected`.
    pub fn has_code(&self, expected: Code) -> bool {
        matches!(self, Self::Command { source, .. } if get_tpm_code(*source) == Some(expected))
    }
}

/// Returns a function that adds the name of the failed `step` to a libtss2 error.
pub fn add_step(step: &str) -> impl Fn(tss_esapi::Error) -> Error {
    move |source| Error::Command { step: step.to_owned(), source }
}

/// Whether the TPM rejected what it was given, rather than failing itself.
pub(super) fn is_parameter_error(error: tss_esapi::Error) -> bool {
    get_response_code(error).is_some_and(|code| code >> 16 == 0 && code & FORMAT_ONE != 0)
}

/// Returns the TSS2_RC in `error`. Its upper half names the software layer, and is 0 for the TPM.
fn get_response_code(error: tss_esapi::Error) -> Option<u32> {
    match error {
        tss_esapi::Error::Tss2Error(Tss2ResponseCode::FormatZero(code)) => Some(code.0),
        tss_esapi::Error::Tss2Error(Tss2ResponseCode::FormatOne(code)) => Some(code.0),
        _ => None,
    }
}

/// Decodes `error` if the TPM returned it. The software layers reuse its numbers for other errors.
fn get_tpm_code(error: tss_esapi::Error) -> Option<Code> {
    match error {
        tss_esapi::Error::Tss2Error(code) if get_response_code(error)? >> 16 == 0 => code.kind(),
        _ => None,
    }
}

fn is_transient_code(code: u32) -> bool {
    let is_warning = code & (WARNING | FORMAT_ONE) == WARNING;
    is_warning || (code >> 16 != 0 && TSS_IO_ERRORS.contains(&(code & 0xffff)))
}

fn describe_cause(error: tss_esapi::Error) -> String {
    let cause = match (get_tpm_code(error), get_response_code(error)) {
        (_, Some(TPM_RC_LOCKOUT)) => {
            "it is in lockout, as after repeated power cuts. Wait for it to recover, or run \
             tpm2_dictionarylockout --clear-lockout"
        }
        (Some(Code::BadAuth | Code::AuthFail), _) => {
            "it wants a password, and Ravelin needs the owner and endorsement passwords empty"
        }
        (Some(Code::NvSpace), _) => "its NV memory is full. Free some with tpm2_nvundefine",
        (Some(Code::Handle | Code::Hierarchy), _) => {
            "its owner or endorsement hierarchy is switched off. A reboot switches them on"
        }
        (_, Some(code)) if code >> 16 != 0 => {
            return format!(" (libtss2 error {code:#x}): check that it is running");
        }
        _ => return format!(" ({error}): check that it is running"),
    };
    format!(": {cause}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warnings_and_io_errors_are_transient_and_rejections_are_not() {
        // RETRY, TESTING, YIELDED, LOCKOUT, NV_RATE, OBJECT_MEMORY from the kernel, TCTI IO_ERROR.
        for code in [0x922, 0x90a, 0x908, 0x921, 0x920, 0xb_0902, 0xa_000a] {
            assert!(is_transient_code(code), "{code:#x}");
        }
        // BAD_AUTH, FAILURE, COMMAND_CODE, NV_SPACE, a response with a wrong HMAC.
        for code in [0x9a2, 0x101, 0x143, 0xb_0143, 0x14b, 0x7_001b] {
            assert!(!is_transient_code(code), "{code:#x}");
        }
    }
}
