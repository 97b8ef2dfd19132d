//! The three messages, each of a fixed size, that open every connection.
//!
//! The dialler names the node that it wants and gives a nonce. The listener answers with its own
//! nonce and an HMAC over both. The dialler then gives its HMAC, which also covers the door that
//! it asks for. With no secret the key is empty.

use super::{Door, Id, Service};
use bytemuck::{Pod, Zeroable, bytes_of};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

const MAGIC: [u8; 8] = *b"allhands";
/// Changes whenever ranks of two releases could misread each other. Data travels in the host's byte
/// order and word size, so a host that differs in either has another version.
pub(crate) const VERSION: u16 = if usize::BITS == 64 { 1 } else { 1 + (1 << 14) };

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
    /// Zeroes, like the rest, if the dialler wants another node.
    node: Id,
    nonce: Id,
    tag: Tag,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Request {
    owner: Id,
    service: u32,
    from: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Proof {
    request: Request,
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
    pub fn answer(&self, key: &Key, node: Id, nonce: Id) -> (Challenge, bool) {
        let mut challenge = Challenge { magic: MAGIC, version: VERSION, ..Zeroable::zeroed() };
        if self.wanted == node {
            let tag = key.over(b"L", self, &nonce).finalize().into_bytes().into();
            challenge = Challenge { node, nonce, tag, ..challenge };
        }
        (challenge, self.wanted == node && self.version == VERSION)
    }

    /// The dialler checks the listener, and asks for a door.
    pub fn prove(
        &self,
        key: &Key,
        challenge: &Challenge,
        door: Door,
        from: u32,
    ) -> Result<Proof, Refusal> {
        if challenge.magic != MAGIC || challenge.node != self.wanted {
            return Err(Refusal::SomeoneElse);
        }
        if challenge.version != VERSION {
            return Err(Refusal::Version(challenge.version));
        }
        key.over(b"L", self, &challenge.nonce)
            .verify_slice(&challenge.tag)
            .map_err(|_| Refusal::Secret)?;
        let request = Request { owner: door.owner, service: door.service as u32, from };
        let tag = key.over(b"D", self, &challenge.nonce).chain_update(bytes_of(&request));
        Ok(Proof { request, tag: tag.finalize().into_bytes().into() })
    }

    /// The listener checks the dialler, and learns the door and who asks for it.
    pub fn admit(&self, key: &Key, challenge: &Challenge, proof: &Proof) -> Option<(Door, u32)> {
        let Proof { request, tag } = proof;
        key.over(b"D", self, &challenge.nonce)
            .chain_update(bytes_of(request))
            .verify_slice(tag)
            .ok()?;
        let service = *Service::ALL.get(request.service as usize)?;
        Some((Door { owner: request.owner, service }, request.from))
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
    let door = Door { owner: [0; 16], service: Service::Calls };
    assert!(Hello::new([0; 16], [2; 16]).prove(&key, &padded(bytes), door, 0).is_err());
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODE: Id = [1; 16];
    const DOOR: Door = Door { owner: [2; 16], service: Service::Watch };

    #[test]
    fn a_proof_opens_one_door_once() {
        let (key, hello) = (Key::new(Some("a")), Hello::new(NODE, [3; 16]));
        let (challenge, _) = hello.answer(&key, NODE, [4; 16]);
        let mut proof = hello.prove(&key, &challenge, DOOR, 7).unwrap();
        assert_eq!(hello.admit(&key, &challenge, &proof), Some((DOOR, 7)));

        let (later, _) = hello.answer(&key, NODE, [5; 16]);
        assert_eq!(hello.admit(&key, &later, &proof), None);
        assert_eq!(
            Hello::new(NODE, [6; 16]).prove(&key, &challenge, DOOR, 7).err(),
            Some(Refusal::Secret)
        );
        proof.request.from = 8;
        assert_eq!(hello.admit(&key, &challenge, &proof), None);
    }

    #[test]
    fn a_dialler_tells_another_node_from_another_secret_or_version() {
        let (key, hello) = (Key::new(Some("a")), Hello::new(NODE, [3; 16]));
        let refusal = |challenge| hello.prove(&key, &challenge, DOOR, 0).err().unwrap();
        assert_eq!(refusal(hello.answer(&key, [9; 16], [4; 16]).0), Refusal::SomeoneElse);
        assert_eq!(refusal(hello.answer(&Key::new(None), NODE, [4; 16]).0), Refusal::Secret);
        let newer = Challenge { version: 99, ..hello.answer(&key, NODE, [4; 16]).0 };
        assert_eq!(refusal(newer), Refusal::Version(99));
    }
}
