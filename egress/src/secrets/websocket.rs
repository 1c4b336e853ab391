//! A WebSocket to a secret's host (RFC 6455). Messages from the host are masked, and may reach the
//! client in other fragments than they came in.

use std::io;

use tokio::io::{
    AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader,
};

use crate::mask::Masker;

const FINAL: u8 = 0x80;
const CONTROL: u8 = 0x08;
const CONTINUATION: u8 = 0;

pub async fn relay_messages(
    client: impl AsyncRead + AsyncWrite,
    server: impl AsyncRead + AsyncWrite,
    masker: Masker,
) {
    let (mut from_client, mut to_client) = tokio::io::split(client);
    let (from_server, mut to_server) = tokio::io::split(server);
    tokio::select! {
        _ = tokio::io::copy(&mut from_client, &mut to_server) => {}
        _ = mask_frames(BufReader::new(from_server), &mut to_client, masker) => {}
    }
    let _ = tokio::join!(to_client.shutdown(), to_server.shutdown());
}

async fn mask_frames(
    mut reader: impl AsyncBufRead + Unpin,
    mut writer: impl AsyncWrite + Unpin,
    mut masker: Masker,
) -> io::Result<()> {
    loop {
        let [first_byte, second_byte] = reader.read_u16().await?.to_be_bytes();
        let mut remaining = match second_byte {
            // No extension was agreed, and a server's frames have no masking key.
            _ if first_byte & 0x70 != 0 => return Err(io::ErrorKind::InvalidData.into()),
            ..=125 => second_byte.into(),
            126 if first_byte & CONTROL == 0 => reader.read_u16().await?.into(),
            127 if first_byte & CONTROL == 0 => reader.read_u64().await?,
            _ => return Err(io::ErrorKind::InvalidData.into()),
        };
        if first_byte & CONTROL != 0 {
            let mut payload = vec![0; second_byte.into()];
            reader.read_exact(&mut payload).await?;
            send_frame(&mut writer, first_byte, &masker.mask_complete(&payload)).await?;
            continue;
        }
        let mut opcode = first_byte & !FINAL;
        loop {
            let available = if remaining == 0 { &[] } else { reader.fill_buf().await? };
            let consumed = remaining.min(available.len() as u64) as usize;
            if consumed == 0 && remaining > 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            let mut payload = masker.feed(&available[..consumed]);
            reader.consume(consumed);
            remaining -= consumed as u64;
            if remaining == 0 && first_byte & FINAL != 0 {
                payload.extend(masker.finish());
                opcode |= FINAL;
            }
            send_frame(&mut writer, opcode, &payload).await?;
            opcode = CONTINUATION;
            if remaining == 0 {
                break;
            }
        }
    }
}

async fn send_frame(
    writer: &mut (impl AsyncWrite + Unpin),
    first_byte: u8,
    payload: &[u8],
) -> io::Result<()> {
    let length = match payload.len() {
        short @ ..=125 => vec![short as u8],
        medium @ ..=0xffff => [&[126], &(medium as u16).to_be_bytes()[..]].concat(),
        long => [&[127], &(long as u64).to_be_bytes()[..]].concat(),
    };
    writer.write_all(&[&[first_byte], &length[..], payload].concat()).await?;
    writer.flush().await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn value_is_masked_across_fragments_and_in_control_frames() {
        let frames = b"\x01\x05a sec\x89\x06secret\x80\x05ret b\x82\x00";
        let mut output = Vec::new();
        let result = mask_frames(&frames[..], &mut output, Masker::new([&b"secret"[..]])).await;
        assert_eq!(result.unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
        assert_eq!(output, b"\x01\x02a \x89\x06******\x80\x08****** b\x82\x00");
    }
}
