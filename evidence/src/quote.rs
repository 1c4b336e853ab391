//! TPM quotes.

use crate::key::{PublicKey, Signature};
use crate::reader::Reader;
use crate::{Bank, Pcrs, VerificationError};

const TPM_GENERATED_VALUE: u32 = 0xff54_4347;
const TPM_ST_ATTEST_QUOTE: u16 = 0x8018;

/// An unverified quote, and the PCR values that it is claimed to cover.
#[derive(Clone, Copy, Debug)]
pub struct Quote<'a> {
    /// A TPMS_ATTEST.
    pub attest: &'a [u8],
    /// Its signature.
    pub signature: Signature<'a>,
    /// The signature's hash, which need not be the bank's.
    pub hash: Bank,
    /// The bank of `pcrs`.
    pub bank: Bank,
    /// Every PCR that it covers.
    pub pcrs: &'a Pcrs,
}

/// PCR values that a key signed together with the expected qualifying data.
#[derive(Clone, Debug)]
pub struct VerifiedQuote {
    bank: Bank,
    pcrs: Pcrs,
}

impl VerifiedQuote {
    pub fn bank(&self) -> Bank {
        self.bank
    }

    pub fn pcrs(&self) -> &Pcrs {
        &self.pcrs
    }
}

impl Quote<'_> {
    pub fn verify(
        &self,
        key: &PublicKey,
        qualifying_data: &[u8],
    ) -> Result<VerifiedQuote, VerificationError> {
        if !key.verify_signature(self.attest, self.signature, self.hash) {
            return Err(VerificationError::new(
                "quote signature",
                "a signature by the attestation key",
                "one that does not verify",
                "The quote was changed, or another key made it",
            ));
        }
        let mut reader = Reader::new("quote", self.attest);
        let magic = reader.read_u32_be()?;
        let attest_type = reader.read_u16_be()?;
        if (magic, attest_type) != (TPM_GENERATED_VALUE, TPM_ST_ATTEST_QUOTE) {
            return Err(VerificationError::new(
                "quote type",
                format!("magic {TPM_GENERATED_VALUE:#x} and type {TPM_ST_ATTEST_QUOTE:#x}"),
                format!("magic {magic:#x} and type {attest_type:#x}"),
                "The key signed something other than a quote",
            ));
        }
        let _signer = reader.read_tpm2b()?;
        let extra_data = reader.read_tpm2b()?;
        if extra_data != qualifying_data {
            return Err(VerificationError::new(
                "quote freshness",
                format!("the qualifying data {}", hex::encode(qualifying_data)),
                hex::encode(extra_data),
                "The quote was made for another request",
            ));
        }
        let _clock_and_firmware = reader.take(17 + 8)?;
        self.check_selection(&mut reader)?;
        let signed = reader.read_tpm2b()?;
        let digest = self.hash.hash(self.pcrs.values());
        reader.finish()?;
        // Without the lengths, bytes could be shifted from one PCR to its neighbour.
        if signed != digest || self.pcrs.values().any(|value| value.len() != self.bank.size()) {
            return Err(VerificationError::new(
                "quoted PCR values",
                format!("{} values with the digest {}", self.bank, hex::encode(signed)),
                format!("others, with the digest {}", hex::encode(digest)),
                "A PCR was extended while it was being quoted, or the values were changed",
            ));
        }
        Ok(VerifiedQuote { bank: self.bank, pcrs: self.pcrs.clone() })
    }

    fn check_selection(&self, reader: &mut Reader) -> Result<(), VerificationError> {
        if reader.read_u32_be()? != 1 {
            return Err(reader.build_error("a selection of other than one bank"));
        }
        let (id, [size]) = (reader.read_u16_be()?, reader.read_array()?);
        let bits = reader.take(size.into())?;
        let signed: Vec<_> =
            (0..bits.len() * 8).filter(|index| bits[index / 8] >> (index % 8) & 1 == 1).collect();
        let claimed: Vec<_> = self.pcrs.keys().map(|index| usize::from(*index)).collect();
        if id == self.bank.id() && signed == claimed && !signed.is_empty() {
            return Ok(());
        }
        let bank = Bank::from_id(id).map_or_else(|| format!("{id:#x}"), |bank| bank.to_string());
        Err(VerificationError::new(
            "quoted PCR selection",
            format!("{} PCRs {claimed:?}", self.bank),
            format!("{bank} PCRs {signed:?}"),
            "The TPM does not have that bank switched on, or the quote is of other PCRs",
        ))
    }
}
