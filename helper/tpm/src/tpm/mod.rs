//! TPM access through libtss2.

mod error;
mod keys;
mod nv;
mod quote;
mod transport;

use std::os::fd::{AsFd, BorrowedFd};

use ravelin_tpm_protocol::HelperPaths;
use tss_esapi::Context;
use tss_esapi::constants::{CapabilityType, PropertyTag};
use tss_esapi::handles::{KeyHandle, ObjectHandle, TpmHandle};
use tss_esapi::interface_types::session_handles::AuthSession;
use tss_esapi::structures::CapabilityData;

use error::is_parameter_error;
pub use error::{Error, add_step};
pub use keys::{Key, Sealed, SealingHierarchy};
pub use nv::{Index, Layout};
use transport::Transport;

const TPM_ST_NO_SESSIONS: u16 = 0x8001;
const TPM_CC_FLUSH_CONTEXT: u32 = 0x165;

/// A connection to the TPM. It must be [locked](Self::lock) before use.
pub struct Tpm {
    // Dropped first, so that its keys are unloaded while the lock is still held.
    context: Context,
    transport: Transport,
    /// The primary keys that are loaded.
    loaded_keys: Vec<KeyHandle>,
    /// Whether the TPM's certificates are ignored because it is a development machine's.
    pub is_simulator: bool,
}

/// The descriptor that has the lock.
impl AsFd for Tpm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.transport.file.as_fd()
    }
}

impl Tpm {
    /// Opens the TPM and loads libtss2's transport module. Only this step needs root.
    pub fn open(paths: &HelperPaths, is_simulator: bool) -> Result<Self, Error> {
        let transport = Transport::open(paths)?;
        let context = Context::new(transport.get_tcti()?).map_err(add_step("respond"))?;
        Ok(Self { context, transport, loaded_keys: Vec::new(), is_simulator })
    }

    /// Waits for exclusive use of the TPM among Ravelin's processes, which lasts until drop.
    pub fn lock(&mut self) -> Result<&mut Self, Error> {
        self.transport.lock()?;
        if self.transport.is_swtpm {
            self.flush_stale_handles()?;
        }
        Ok(self)
    }

    /// Unloads every [`Key`], since a TPM may have only three object slots.
    pub fn unload_keys(&mut self) -> Result<(), Error> {
        while let Some(handle) = self.loaded_keys.pop() {
            self.context.flush_context(handle.into()).map_err(add_step("unload a key"))?;
        }
        Ok(())
    }

    /// swtpm has no resource manager, so it keeps the objects and sessions of a killed process.
    fn flush_stale_handles(&mut self) -> Result<(), Error> {
        for first in [0x8000_0000_u32, 0x0200_0000] {
            for handle in self.list_handles(first, 8)? {
                self.transport.send_raw_command(
                    None,
                    TPM_ST_NO_SESSIONS,
                    TPM_CC_FLUSH_CONTEXT,
                    &handle.to_be_bytes(),
                )?;
            }
        }
        Ok(())
    }

    /// Lists at most `max_count` handles in use, starting at `first`.
    pub fn list_handles(&mut self, first: u32, max_count: u32) -> Result<Vec<u32>, Error> {
        let response = self.context.get_capability(CapabilityType::Handles, first, max_count);
        match response.map_err(add_step("list its handles"))? {
            (CapabilityData::Handles(list), _) => {
                Ok(list.iter().map(|&handle| handle.into()).collect())
            }
            _ => Err(Error::InvalidResponse("another capability than its handles")),
        }
    }

    /// Returns the first four bytes of the TPM's manufacturer and model strings, which are not
    /// authenticated.
    pub fn get_vendor_ids(&mut self) -> Result<[[u8; 4]; 2], Error> {
        let manufacturer = self.get_property(PropertyTag::Manufacturer)?;
        let model = self.get_property(PropertyTag::VendorString1)?;
        Ok([manufacturer, model].map(|value| value.unwrap_or(0).to_be_bytes()))
    }

    /// Reads the property `tag` alone. `Context::get_tpm_property` reads the next three too, and
    /// fails on one that it does not know, such as TPM_PT_FIRMWARE_SVN of revision 1.83.
    fn get_property(&mut self, tag: PropertyTag) -> Result<Option<u32>, Error> {
        let response = self.context.get_capability(CapabilityType::TpmProperties, tag.into(), 1);
        match response.map_err(add_step("describe itself"))? {
            (CapabilityData::TpmProperties(properties), _) => {
                Ok(properties.find(tag).map(|property| property.value()))
            }
            _ => Err(Error::InvalidResponse("another capability than its properties")),
        }
    }

    /// Opens an NV index or a persistent key, if it exists. Existence is taken from the TPM's list,
    /// because a direct query also returns TPM_RC_HANDLE while the owner hierarchy is disabled.
    fn find_handle(&mut self, handle: u32) -> Result<Option<ObjectHandle>, Error> {
        if self.list_handles(handle, 1)? != [handle] {
            return Ok(None);
        }
        let found =
            TpmHandle::try_from(handle).and_then(|handle| self.context.tr_from_tpm_public(handle));
        found.map(Some).map_err(add_step(&format!("open {handle:#010x}")))
    }

    /// Runs `commands` with the empty password as authorization.
    fn run_authorized<T>(
        &mut self,
        step: &str,
        commands: impl FnOnce(&mut Context) -> tss_esapi::Result<T>,
    ) -> Result<T, Error> {
        let result = self.context.execute_with_session(Some(AuthSession::Password), commands);
        result.map_err(add_step(step))
    }
}
