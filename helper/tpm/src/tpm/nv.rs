//! The TPM's non-volatile memory.

use tss_esapi::attributes::NvIndexAttributes;
use tss_esapi::constants::PropertyTag;
use tss_esapi::constants::response_code::Tss2ResponseCodeKind as Code;
use tss_esapi::handles::{NvIndexHandle, NvIndexTpmHandle};
use tss_esapi::interface_types::algorithm::HashingAlgorithm;
use tss_esapi::interface_types::resource_handles::{NvAuth, Provision};
use tss_esapi::structures::{MaxNvBuffer, NvPublic};

use super::{Error, Tpm, add_step};
use crate::monitor::Monitor;

const TPM_ST_SESSIONS: u16 = 0x8002;
const WRITTEN: u32 = 0x2000_0000;
/// The smallest TPM_PT_NV_BUFFER_MAX that a PC's TPM may have.
const DEFAULT_CHUNK_SIZE: usize = 512;

/// The definition of one of Ravelin's NV indices.
#[derive(Clone, Copy)]
pub struct Layout {
    /// A TPMA_NV, which also contains the index's type.
    pub attributes: u32,
    pub size: usize,
}

/// An index that exists.
pub struct Index {
    number: u32,
    handle: NvIndexHandle,
    public: NvPublic,
}

impl Index {
    /// Whether it has exactly this type, these attributes and this size.
    pub fn has_layout(&self, layout: Layout) -> bool {
        self.public.attributes().0 & !WRITTEN == layout.attributes
            && self.public.authorization_policy().is_empty()
            && self.public.data_size() == layout.size
    }
}

impl Tpm {
    pub fn find_index(&mut self, number: u32) -> Result<Option<Index>, Error> {
        let Some(handle) = self.find_handle(number)?.map(NvIndexHandle::from) else {
            return Ok(None);
        };
        let described = self.context.nv_read_public(handle);
        let (public, _) = described.map_err(add_step(&format!("describe NV {number:#010x}")))?;
        Ok(Some(Index { number, handle, public }))
    }

    pub fn define(&mut self, number: u32, layout: Layout) -> Result<Index, Error> {
        self.run_authorized(&format!("define NV {number:#010x}"), |context| {
            let public = NvPublic::builder()
                .with_nv_index(NvIndexTpmHandle::new(number)?)
                .with_index_name_algorithm(HashingAlgorithm::Sha256)
                .with_index_attributes(NvIndexAttributes(layout.attributes))
                .with_data_area_size(layout.size)
                .build()?;
            let handle = context.nv_define_space(Provision::Owner, None, public.clone())?;
            Ok(Index { number, handle, public })
        })
    }

    pub fn undefine(&mut self, index: Index) -> Result<(), Error> {
        self.run_authorized(&format!("remove NV {:#010x}", index.number), |context| {
            context.nv_undefine_space(Provision::Owner, index.handle)
        })
    }

    /// Writes `bytes` at offset 0 of `index`, in one command.
    pub fn write(&mut self, index: &Index, bytes: &[u8]) -> Result<(), Error> {
        self.run_authorized(&format!("write NV {:#010x}", index.number), |context| {
            context.nv_write(NvAuth::NvIndex(index.handle), index.handle, bytes.try_into()?, 0)
        })
    }

    /// Reads the whole index `number`, or returns `None` if it does not exist or was never written.
    pub fn read_contents(&mut self, number: u32) -> Result<Option<Vec<u8>>, Error> {
        self.find_index(number)?.map_or(Ok(None), |index| self.read(&index))
    }

    /// Reads the whole of `index`, or returns `None` if it was never written.
    pub fn read(&mut self, index: &Index) -> Result<Option<Vec<u8>>, Error> {
        if index.public.attributes().written() { self.force_read(index) } else { Ok(None) }
    }

    /// Like [`Self::read`], but sends TPM2_NV_Read even if `index` is marked as never written.
    pub fn force_read(&mut self, index: &Index) -> Result<Option<Vec<u8>>, Error> {
        let attributes = index.public.attributes();
        let index_auth = NvAuth::NvIndex(index.handle);
        // The owner comes first: Azure gives its indices a random password at each boot.
        let first_auth = if attributes.owner_read() || !attributes.auth_read() {
            NvAuth::Owner
        } else {
            index_auth
        };
        // Without NO_DA, a wrong index password would count towards lockout.
        let has_fallback = attributes.owner_read() && attributes.auth_read() && attributes.no_da();
        let result = match self.read_chunks(index, first_auth) {
            Err(error) if has_fallback && error.has_code(Code::BadAuth) => {
                self.read_chunks(index, index_auth)
            }
            result => result,
        };
        match result {
            Err(error) if error.has_code(Code::NvUninitialized) => Ok(None),
            result => result.map(Some),
        }
    }

    fn read_chunks(&mut self, index: &Index, auth: NvAuth) -> Result<Vec<u8>, Error> {
        let size = index.public.data_size();
        let chunk_size = if size <= DEFAULT_CHUNK_SIZE {
            DEFAULT_CHUNK_SIZE
        } else {
            let limit = self.get_property(PropertyTag::NvBufferMax)?;
            limit.map_or(DEFAULT_CHUNK_SIZE, |limit| {
                (limit as usize).clamp(1, MaxNvBuffer::MAX_SIZE)
            })
        };
        self.run_authorized(&format!("read NV {:#010x}", index.number), |context| {
            let mut bytes = Vec::with_capacity(size);
            for offset in (0..size).step_by(chunk_size) {
                let length = chunk_size.min(size - offset) as u16;
                bytes.extend(context.nv_read(auth, index.handle, length, offset as u16)?.value());
            }
            Ok(bytes)
        })
    }

    /// Sends a vendor's command that takes one of our indices as both of its handles.
    pub fn send_vendor_command(
        &mut self,
        monitor: &Monitor,
        code: u32,
        index: &Index,
    ) -> Result<(), Error> {
        const EMPTY_PASSWORD: [u8; 13] = [0, 0, 0, 9, 0x40, 0, 0, 9, 0, 0, 0, 0, 0];
        let handle = index.number.to_be_bytes();
        self.transport.send_raw_command(
            Some(monitor),
            TPM_ST_SESSIONS,
            code,
            &[&handle[..], &handle, &EMPTY_PASSWORD].concat(),
        )
    }
}
