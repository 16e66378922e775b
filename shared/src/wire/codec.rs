//! Frames: a big-endian 32-bit length, then bincode. No other module knows about bincode.

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::limits;

#[derive(Debug, thiserror::Error)]
pub enum WireError {
    #[error("the link was lost")]
    Lost,
    #[error("a message of {size} bytes is over the limit of {}", limits::bytes(*limit))]
    TooLarge { size: usize, limit: usize },
    #[error("a message is malformed: {0}")]
    Malformed(String),
    #[error("a message came out of turn")]
    Unexpected,
}

impl From<std::io::Error> for WireError {
    fn from(_: std::io::Error) -> Self {
        Self::Lost
    }
}

pub async fn send<T: Serialize>(stream: &mut (impl AsyncWrite + Unpin), message: &T) -> Result<(), WireError> {
    Ok(stream.write_all(&encode(message)?).await?)
}

/// Not safe to cancel and call again: a part of the frame may have been read.
pub async fn receive<T: DeserializeOwned>(stream: &mut (impl AsyncRead + Unpin), limit: usize) -> Result<T, WireError> {
    receive_within(stream, || limit).await
}

/// For a limit that may change while the frame is awaited.
pub async fn receive_within<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    limit: impl FnOnce() -> usize,
) -> Result<T, WireError> {
    let size = stream.read_u32().await? as usize;
    let limit = limit();
    if size > limit {
        return Err(WireError::TooLarge { size, limit });
    }
    // Memory follows the bytes that arrive, not the length that was claimed.
    let mut body = Vec::with_capacity(size.min(4096));
    if stream.take(size as u64).read_to_end(&mut body).await? < size {
        return Err(WireError::Lost);
    }
    decode(&body)
}

fn encode<T: Serialize>(message: &T) -> Result<Vec<u8>, WireError> {
    let mut frame = vec![0; 4];
    let size = bincode::serde::encode_into_std_write(message, &mut frame, bincode::config::standard())
        .map_err(|error| WireError::Malformed(error.to_string()))?;
    if size > limits::SERVER_FRAME {
        return Err(WireError::TooLarge { size, limit: limits::SERVER_FRAME });
    }
    frame[..4].copy_from_slice(&(size as u32).to_be_bytes());
    Ok(frame)
}

fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, WireError> {
    // bincode allocates what a length inside the frame claims, up to its limit, so small frames get a small one.
    const SMALL: usize = 4 * limits::UNADMITTED_FRAME;
    let config = bincode::config::standard();
    let decoded = if body.len() <= limits::UNADMITTED_FRAME {
        bincode::serde::decode_from_slice(body, config.with_limit::<SMALL>())
    } else {
        bincode::serde::decode_from_slice(body, config.with_limit::<{ limits::SERVER_FRAME + SMALL }>())
    };
    match decoded {
        Ok((message, used)) if used == body.len() => Ok(message),
        Ok(_) => Err(WireError::Malformed("it has trailing bytes".into())),
        Err(error) => Err(WireError::Malformed(error.to_string())),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::secret::Secret;
    use crate::wire::{Hello, Json, Notice, Reply, Report, Request};

    #[tokio::test]
    async fn claimed_lengths_are_not_believed() {
        let outer = receive::<Hello>(&mut &[0xff; 4][..], limits::UNADMITTED_FRAME).await;
        assert!(matches!(outer, Err(WireError::TooLarge { .. })));
        let inner = decode::<Hello>(&[253, 255, 255, 255, 255, 255, 255, 255, 127]);
        assert!(matches!(inner, Err(WireError::Malformed(_))));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn whatever_decodes_encodes_to_an_equal_message(body in prop::collection::vec(0u8..8, 0..12)) {
            if let Ok(reply) = decode::<Reply>(&body) {
                prop_assert_eq!(&encode(&reply).unwrap()[4..], &body[..]);
            }
        }
    }

    #[test]
    fn fuzzing_frames() {
        let (json, id) = (Json::new(&Default::default()), crate::job::JobId::generate());
        let hello = Hello {
            id: "vm".parse().unwrap(),
            token: Some(Secret::new("t")),
            version: "1".into(),
            boot: "b".into(),
            address: [1; 16].into(),
            is_trial: false,
        };
        let frames = [
            encode(&hello),
            encode(&Report::Facts { grains: json.clone(), services: Json::new(&Default::default()) }),
            encode(&Notice::Admitted { heartbeat_ms: 2000 }),
            encode(&Request::Collect(id)),
            encode(&Request::Rendered(Ok(crate::digest::Content::of(b"a")))),
            encode(&Reply::Ready { grains: json }),
            encode(&Reply::Need(crate::digest::Digest::of("a"))),
        ];
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        fleetd_fuzz::bytes(&frames.map(Result::unwrap), |frame| {
            let _ = runtime.block_on(receive::<Report>(&mut &frame[..], limits::AGENT_FRAME));
            let body = frame.get(4..).unwrap_or_default();
            let are = [decode::<Hello>(body).is_ok(), decode::<Report>(body).is_ok(), decode::<Notice>(body).is_ok()];
            are.contains(&true) | decode::<Request>(body).is_ok() | decode::<Reply>(body).is_ok()
        });
    }
}
