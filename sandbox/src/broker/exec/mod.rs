//! Keeps denied files from being executed.
//!
//! Only the kernel can perform an `execve`, and it looks the path up again. So the path is checked
//! before the call, and the loaded program is verified before its first instruction.

pub mod arguments;
pub mod interpreter;
pub mod lock;
pub mod pending;
pub mod verify;
