//! Reading and quoting PCRs.

use std::collections::BTreeSet;

use ravelin_evidence::{Bank, Pcrs};
use tss_esapi::constants::SessionType;
use tss_esapi::handles::SessionHandle;
use tss_esapi::interface_types::algorithm::HashingAlgorithm;
use tss_esapi::interface_types::session_handles::AuthSession;
use tss_esapi::structures::{PcrSelectionList, PcrSlot, SignatureScheme, SymmetricDefinition};
use tss_esapi::traits::Marshall;

use super::{Error, Key, Tpm, add_step};

impl Tpm {
    /// The values of these PCRs, or `None` if the TPM does not have them in this bank.
    pub fn read_pcrs(&mut self, bank: Bank, indices: &BTreeSet<u8>) -> Result<Option<Pcrs>, Error> {
        let mut pcrs = Pcrs::new();
        // A TPM returns at most eight at a time.
        for batch in Vec::from_iter(indices.iter().copied()).chunks(8) {
            let read = build_selection(bank, batch).and_then(|list| self.context.pcr_read(list));
            let (_, _, values) = read.map_err(add_step(&format!("read its {bank} PCRs")))?;
            if values.len() != batch.len() {
                return Ok(None);
            }
            pcrs.extend(
                batch.iter().copied().zip(values.value().iter().map(|value| value.to_vec())),
            );
        }
        Ok(Some(pcrs))
    }

    /// Returns a TPMS_ATTEST and its TPMT_SIGNATURE.
    ///
    /// Given an endorsement key, the command runs in a session whose secret is encrypted to that
    /// key. libtss2 checks the response's HMAC, which covers the signer's Name. So success proves
    /// that one TPM has both keys.
    pub fn quote(
        &mut self,
        signer: &Key,
        endorsement: Option<&Key>,
        data: &[u8],
        bank: Bank,
        pcrs: &Pcrs,
    ) -> Result<(Vec<u8>, Vec<u8>), Error> {
        let session = endorsement.map(|key| self.start_salted_session(key)).transpose()?;
        let quoted =
            self.context.execute_with_session(session.or(Some(AuthSession::Password)), |context| {
                let list = build_selection(bank, &Vec::from_iter(pcrs.keys().copied()))?;
                let (attest, signature) =
                    context.quote(signer.handle, data.try_into()?, SignatureScheme::Null, list)?;
                if let Some(session) = session {
                    context.flush_context(SessionHandle::from(session).into())?;
                }
                Ok((attest.marshall()?, signature.marshall()?))
            });
        quoted.map_err(add_step(if session.is_some() { PROVE_POSSESSION_STEP } else { "quote" }))
    }

    fn start_salted_session(&mut self, key: &Key) -> Result<AuthSession, Error> {
        let cipher = SymmetricDefinition::AES_128_CFB;
        let hash = HashingAlgorithm::Sha256;
        let started = self.context.start_auth_session(
            Some(key.handle),
            None,
            None,
            SessionType::Hmac,
            cipher,
            hash,
        );
        started
            .map_err(add_step(PROVE_POSSESSION_STEP))?
            .ok_or(Error::InvalidResponse("no session handle"))
    }
}

const PROVE_POSSESSION_STEP: &str = "prove that it holds its endorsement key";

fn build_selection(bank: Bank, indices: &[u8]) -> tss_esapi::Result<PcrSelectionList> {
    let slot = |index: &u8| PcrSlot::try_from(1_u32.checked_shl((*index).into()).unwrap_or(0));
    let slots: Vec<_> = indices.iter().map(slot).collect::<Result<_, _>>()?;
    PcrSelectionList::builder().with_selection(bank.id().try_into()?, &slots).build()
}
