//! The program's exit status.

/// Like `std::process::ExitCode`, but with a readable value.
#[derive(Clone, Copy)]
pub struct ExitCode(pub u8);

impl ExitCode {
    pub const SUCCESS: Self = Self(0);
    pub const FAILURE: Self = Self(1);
    /// Ravelin rejected the request, or failed.
    pub const REFUSED: Self = Self(ravelin::Report::ERROR_CODE);
}

impl From<u8> for ExitCode {
    fn from(code: u8) -> Self {
        Self(code)
    }
}
