//! The three messages, each of a fixed size, that open every connection.
//!
//! The dialler names the runtime that it wants and gives a nonce. The listener answers with its own
//! nonce and an HMAC over both. The dialler then gives its HMAC, which also covers the service that
//! it asks for. With no secret the key is empty.

use super::{Id, Service, ServiceId};
use bytemuck::{Pod, Zeroable, bytes_of};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

const MAGIC: [u8; 8] = *b"allhands";
/// Changes whenever ranks of two releases could misread each other. Data travels in the host's byte
/// order and word size, so a host that differs in either has another version.
pub(crate) const VERSION: u16 = if usize::BITS == 64 { 2 } else { 2 + (1 << 14) };

type Tag = [u8; 32];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Hello {
    magic: [u8; 8],
    version: u16,
    wanted: Id,
    nonce: Id,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Challenge {
    magic: [u8; 8],
    version: u16,
    /// Zeroes, like the rest, if the dialler wants another runtime.
    runtime: Id,
    nonce: Id,
    tag: Tag,
}

/// The service that a dialler asks for, and its rank. On a Unix socket this is the whole handshake.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Wish {
    owner: Id,
    service: u32,
    from: u32,
}

impl Wish {
    pub fn new(id: ServiceId, from: usize) -> Self {
        Self { owner: id.owner, service: id.service as u32, from: from as u32 }
    }

    pub fn open(self) -> Option<(ServiceId, usize)> {
        let service = *Service::ALL.get(self.service as usize)?;
        Some((ServiceId { owner: self.owner, service }, self.from as usize))
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Proof {
    wish: Wish,
    tag: Tag,
}

/// Why a dialler gives up on a listener.
#[derive(Debug, PartialEq)]
pub(crate) enum Refusal {
    SomeoneElse,
    Version(u16),
    Secret,
}

#[derive(Clone)]
pub(crate) struct Key(Hmac<Sha256>);

impl Key {
    pub fn new(secret: Option<&str>) -> Self {
        let key = Hmac::new_from_slice(secret.unwrap_or_default().as_bytes());
        Self(key.expect("HMAC takes a key of any length"))
    }

    fn over(&self, role: &[u8; 1], hello: &Hello, nonce: &Id) -> Hmac<Sha256> {
        self.0.clone().chain_update(role).chain_update(bytes_of(hello)).chain_update(nonce)
    }
}

impl Hello {
    pub fn new(wanted: Id, nonce: Id) -> Self {
        Self { magic: MAGIC, version: VERSION, wanted, nonce }
    }

    pub fn is_ours(&self) -> bool {
        self.magic == MAGIC
    }

    /// The listener's answer, and whether the handshake can go on.
    pub fn answer(&self, key: &Key, runtime: Id, nonce: Id) -> (Challenge, bool) {
        let mut challenge = Challenge { magic: MAGIC, version: VERSION, ..Zeroable::zeroed() };
        if self.wanted == runtime {
            let tag = key.over(b"L", self, &nonce).finalize().into_bytes().into();
            challenge = Challenge { runtime, nonce, tag, ..challenge };
        }
        (challenge, self.wanted == runtime && self.version == VERSION)
    }

    /// The dialler checks the listener, and asks for a service.
    pub fn prove(&self, key: &Key, challenge: &Challenge, wish: Wish) -> Result<Proof, Refusal> {
        if challenge.magic != MAGIC || challenge.runtime != self.wanted {
            return Err(Refusal::SomeoneElse);
        }
        if challenge.version != VERSION {
            return Err(Refusal::Version(challenge.version));
        }
        key.over(b"L", self, &challenge.nonce)
            .verify_slice(&challenge.tag)
            .map_err(|_| Refusal::Secret)?;
        let tag = key.over(b"D", self, &challenge.nonce).chain_update(bytes_of(&wish));
        Ok(Proof { wish, tag: tag.finalize().into_bytes().into() })
    }

    /// The listener checks the dialler, and learns the service and who asks for it.
    pub fn admit(
        &self,
        key: &Key,
        challenge: &Challenge,
        proof: &Proof,
    ) -> Option<(ServiceId, usize)> {
        let signed = key.over(b"D", self, &challenge.nonce).chain_update(bytes_of(&proof.wish));
        signed.verify_slice(&proof.tag).ok()?;
        proof.wish.open()
    }
}

/// Plays both ends against arbitrary bytes, which must never be admitted.
pub fn fuzz(bytes: &[u8]) {
    fn padded<T: Pod>(bytes: &[u8]) -> T {
        let mut value = T::zeroed();
        bytemuck::bytes_of_mut(&mut value).iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
        value
    }
    let (key, hello) = (Key::new(Some("secret")), padded::<Hello>(bytes));
    let (challenge, _) = hello.answer(&key, [0; 16], [1; 16]);
    let rest = bytes.get(size_of::<Hello>()..).unwrap_or_default();
    assert!(hello.admit(&key, &challenge, &padded(rest)).is_none());
    let wish = padded::<Wish>(bytes);
    wish.open();
    assert!(Hello::new([0; 16], [2; 16]).prove(&key, &padded(bytes), wish).is_err());
}

#[cfg(test)]
mod tests {
    use super::*;

    const RUNTIME: Id = [1; 16];
    const SERVICE: ServiceId = ServiceId { owner: [2; 16], service: Service::Monitor };

    #[test]
    fn a_proof_opens_one_service_once() {
        let (key, hello) = (Key::new(Some("a")), Hello::new(RUNTIME, [3; 16]));
        let (challenge, _) = hello.answer(&key, RUNTIME, [4; 16]);
        let mut proof = hello.prove(&key, &challenge, Wish::new(SERVICE, 7)).unwrap();
        assert_eq!(hello.admit(&key, &challenge, &proof), Some((SERVICE, 7)));

        let (later, _) = hello.answer(&key, RUNTIME, [5; 16]);
        assert_eq!(hello.admit(&key, &later, &proof), None);
        assert_eq!(
            Hello::new(RUNTIME, [6; 16]).prove(&key, &challenge, Wish::new(SERVICE, 7)).err(),
            Some(Refusal::Secret)
        );
        proof.wish.from = 8;
        assert_eq!(hello.admit(&key, &challenge, &proof), None);
    }

    #[test]
    fn a_dialler_tells_another_runtime_from_another_secret_or_version() {
        let (key, hello) = (Key::new(Some("a")), Hello::new(RUNTIME, [3; 16]));
        let refusal =
            |challenge| hello.prove(&key, &challenge, Wish::new(SERVICE, 0)).err().unwrap();
        assert_eq!(refusal(hello.answer(&key, [9; 16], [4; 16]).0), Refusal::SomeoneElse);
        assert_eq!(refusal(hello.answer(&Key::new(None), RUNTIME, [4; 16]).0), Refusal::Secret);
        let newer = Challenge { version: 99, ..hello.answer(&key, RUNTIME, [4; 16]).0 };
        assert_eq!(refusal(newer), Refusal::Version(99));
    }
}
