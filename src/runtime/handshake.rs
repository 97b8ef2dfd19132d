//! The messages, each of a fixed size, that open every connection.
//!
//! The dialler names the runtime that it wants and gives a nonce. The listener answers with its own
//! nonce and an HMAC over both. The dialler then gives its HMAC, which also covers the service that
//! it asks for. With no secret the key is empty.
//!
//! Ranks that encrypt do the same with no service named, so that no stranger gets as far as TLS. That
//! much can be relayed, so inside the session each end gives another HMAC, which covers its binding. A
//! relay that ends TLS has two sessions, whose bindings differ.

use super::{Id, Service, ServiceId};
use crate::types::settings::Protection;
use bytemuck::{Pod, Zeroable, bytes_of};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

const MAGIC: [u8; 8] = *b"allhands";
/// Changes whenever ranks of two releases could misread each other. Data travels in the host's byte
/// order and word size, so a host that differs in either has another version.
pub(crate) const VERSION: u16 = if usize::BITS == 64 { 4 } else { 4 + (1 << 14) };
/// These bits go with the version, and give the sender's protection.
const EPHEMERAL: u16 = 1 << 12;
const CERTIFIED: u16 = 1 << 13;

pub(super) type Tag = [u8; 32];
/// What the two ends of a TLS session have, and nobody else.
type Binding = [u8; 32];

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

/// Why one end gives up on the other, which is "it".
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("another program has the port")]
    SomeoneElse,
    #[error(
        "it speaks protocol version {0} and we speak {VERSION}; run one release of allhands on all ranks"
    )]
    Version(u16),
    #[error("it {} and we {}; all ranks must encrypt alike", habit(*.theirs)[0], habit(*.ours)[1])]
    Protection { theirs: u16, ours: u16 },
    #[error("its ALLHANDS_SECRET differs from ours")]
    Secret,
    #[error(
        "its proof of ALLHANDS_SECRET is for another TLS session, so something in between is relaying the connection"
    )]
    Relayed,
}

fn habit(version: u16) -> [&'static str; 2] {
    match version & (EPHEMERAL | CERTIFIED) {
        0 => ["does not encrypt", "do not encrypt"],
        EPHEMERAL => ["has ALLHANDS_ENCRYPT on", "have ALLHANDS_ENCRYPT on"],
        _ => ["has ALLHANDS_TLS_CERT", "have ALLHANDS_TLS_CERT"],
    }
}

/// What both ends must have in common.
#[derive(Clone)]
pub(crate) struct Key {
    secret: Hmac<Sha256>,
    version: u16,
}

impl Key {
    pub fn new(secret: Option<&str>, protection: Protection) -> Self {
        let secret = Hmac::new_from_slice(secret.unwrap_or_default().as_bytes());
        let bits = match protection {
            Protection::Plain => 0,
            Protection::Ephemeral => EPHEMERAL,
            Protection::Certified => CERTIFIED,
        };
        Self { secret: secret.expect("HMAC takes a key of any length"), version: VERSION | bits }
    }

    fn agrees_with(&self, theirs: u16) -> Result<(), Refusal> {
        match theirs & !(EPHEMERAL | CERTIFIED) {
            _ if theirs == self.version => Ok(()),
            VERSION => Err(Refusal::Protection { theirs, ours: self.version }),
            other => Err(Refusal::Version(other)),
        }
    }

    /// The `role` says what else follows, so no HMAC can pass for another.
    fn over(&self, role: &[u8; 1], hello: &Hello, nonce: &Id) -> Hmac<Sha256> {
        self.secret.clone().chain_update(role).chain_update(bytes_of(hello)).chain_update(nonce)
    }

    fn of_listener(&self, hello: &Hello, nonce: &Id, session: Option<&Binding>) -> Hmac<Sha256> {
        match session {
            None => self.over(b"L", hello, nonce),
            Some(binding) => self.over(b"l", hello, nonce).chain_update(binding),
        }
    }

    fn of_dialler(&self, hello: &Hello, nonce: &Id, session: Option<&Binding>) -> Hmac<Sha256> {
        match session {
            None => self.over(b"D", hello, nonce),
            Some(binding) => self.over(b"d", hello, nonce).chain_update(binding),
        }
    }
}

fn tag(hmac: Hmac<Sha256>) -> Tag {
    hmac.finalize().into_bytes().into()
}

impl Hello {
    pub fn new(key: &Key, wanted: Id, nonce: Id) -> Self {
        Self { magic: MAGIC, version: key.version, wanted, nonce }
    }

    pub fn is_ours(&self) -> bool {
        self.magic == MAGIC
    }

    /// The listener's answer, and whether the handshake can go on.
    pub fn answer(&self, key: &Key, runtime: Id, nonce: Id) -> (Challenge, Result<(), Refusal>) {
        let blank = Challenge { magic: MAGIC, version: key.version, ..Zeroable::zeroed() };
        if self.wanted != runtime {
            return (blank, Err(Refusal::SomeoneElse));
        }
        let tag = tag(key.of_listener(self, &nonce, None));
        (Challenge { runtime, nonce, tag, ..blank }, key.agrees_with(self.version))
    }

    /// The dialler checks the listener.
    pub fn check(&self, key: &Key, challenge: &Challenge) -> Result<(), Refusal> {
        if challenge.magic != MAGIC || challenge.runtime != self.wanted {
            return Err(Refusal::SomeoneElse);
        }
        key.agrees_with(challenge.version)?;
        let expected = key.of_listener(self, &challenge.nonce, None);
        expected.verify_slice(&challenge.tag).map_err(|_| Refusal::Secret)
    }

    /// The listener shows that the far end of a TLS session is its own.
    pub fn vouch(&self, key: &Key, challenge: &Challenge, session: &Binding) -> Tag {
        tag(key.of_listener(self, &challenge.nonce, Some(session)))
    }

    /// The dialler checks that.
    pub fn check_session(
        &self,
        key: &Key,
        challenge: &Challenge,
        session: &Binding,
        tag: &Tag,
    ) -> Result<(), Refusal> {
        let expected = key.of_listener(self, &challenge.nonce, Some(session));
        expected.verify_slice(tag).map_err(|_| Refusal::Relayed)
    }

    /// The dialler asks for a service.
    pub fn prove(
        &self,
        key: &Key,
        challenge: &Challenge,
        wish: Wish,
        session: Option<&Binding>,
    ) -> Proof {
        let signed = key.of_dialler(self, &challenge.nonce, session).chain_update(bytes_of(&wish));
        Proof { wish, tag: tag(signed) }
    }

    /// The listener checks the dialler, and learns the service and who asks for it.
    pub fn admit(
        &self,
        key: &Key,
        challenge: &Challenge,
        Proof { wish, tag }: &Proof,
        session: Option<&Binding>,
    ) -> Result<Wish, Refusal> {
        let signed = key.of_dialler(self, &challenge.nonce, session).chain_update(bytes_of(wish));
        let refusal = if session.is_some() { Refusal::Relayed } else { Refusal::Secret };
        signed.verify_slice(tag).map(|()| *wish).map_err(|_| refusal)
    }
}

/// Plays both ends against arbitrary bytes, which must never be admitted.
pub fn fuzz(bytes: &[u8]) {
    fn padded<T: Pod>(bytes: &[u8]) -> T {
        let mut value = T::zeroed();
        bytemuck::bytes_of_mut(&mut value).iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
        value
    }
    let (key, hello) = (Key::new(Some("secret"), Protection::Plain), padded::<Hello>(bytes));
    let (challenge, _) = hello.answer(&key, [0; 16], [1; 16]);
    let rest = bytes.get(size_of::<Hello>()..).unwrap_or_default();
    for session in [None, Some(&[3; 32])] {
        assert!(hello.admit(&key, &challenge, &padded(rest), session).is_err());
    }
    padded::<Wish>(bytes).open();
    assert!(Hello::new(&key, [0; 16], [2; 16]).check(&key, &padded(bytes)).is_err());
}

#[cfg(test)]
mod tests {
    use super::*;
    use Protection::{Certified, Ephemeral, Plain};

    const RUNTIME: Id = [1; 16];
    const SERVICE: ServiceId = ServiceId { owner: [2; 16], service: Service::Monitor };

    #[test]
    fn a_proof_opens_one_service_once() {
        let key = Key::new(Some("a"), Plain);
        let hello = Hello::new(&key, RUNTIME, [3; 16]);
        let (challenge, _) = hello.answer(&key, RUNTIME, [4; 16]);
        let mut proof = hello.prove(&key, &challenge, Wish::new(SERVICE, 7), None);
        let admit = |challenge, proof: &_| hello.admit(&key, challenge, proof, None).ok()?.open();
        assert_eq!(admit(&challenge, &proof), Some((SERVICE, 7)));

        let (later, _) = hello.answer(&key, RUNTIME, [5; 16]);
        assert_eq!(admit(&later, &proof), None);
        let another = Hello::new(&key, RUNTIME, [6; 16]);
        assert_eq!(another.check(&key, &challenge), Err(Refusal::Secret));
        proof.wish.from = 8;
        assert_eq!(admit(&challenge, &proof), None);
    }

    #[test]
    fn a_proof_holds_in_its_own_session_only() {
        let (key, own, other) = (Key::new(Some("a"), Ephemeral), &[7; 32], &[8; 32]);
        let hello = Hello::new(&key, RUNTIME, [3; 16]);
        let (challenge, _) = hello.answer(&key, RUNTIME, [4; 16]);
        let check = |tag| hello.check_session(&key, &challenge, own, &tag);
        assert_eq!(check(hello.vouch(&key, &challenge, own)), Ok(()));
        assert_eq!(check(hello.vouch(&key, &challenge, other)), Err(Refusal::Relayed));
        assert_eq!(check(challenge.tag), Err(Refusal::Relayed));
        for session in [Some(own), Some(other), None] {
            let proof = hello.prove(&key, &challenge, Wish::new(SERVICE, 7), session);
            let admitted = hello.admit(&key, &challenge, &proof, Some(own));
            assert_eq!(admitted.is_ok(), session == Some(own));
        }
    }

    #[test]
    fn a_dialler_tells_another_runtime_from_another_secret_or_version() {
        let key = Key::new(Some("a"), Plain);
        let hello = Hello::new(&key, RUNTIME, [3; 16]);
        let refusal = |challenge| hello.check(&key, &challenge).unwrap_err();
        assert_eq!(refusal(hello.answer(&key, [9; 16], [4; 16]).0), Refusal::SomeoneElse);
        let stranger = Key::new(None, Plain);
        assert_eq!(refusal(hello.answer(&stranger, RUNTIME, [4; 16]).0), Refusal::Secret);
        let newer = Challenge { version: 99, ..hello.answer(&key, RUNTIME, [4; 16]).0 };
        assert_eq!(refusal(newer), Refusal::Version(99));
    }

    #[test]
    fn neither_end_settles_for_another_protection() {
        for ours in [Plain, Ephemeral, Certified] {
            for theirs in [Plain, Ephemeral, Certified] {
                let (dialler, listener) = (Key::new(Some("a"), ours), Key::new(Some("a"), theirs));
                let hello = Hello::new(&dialler, RUNTIME, [3; 16]);
                let (challenge, verdict) = hello.answer(&listener, RUNTIME, [4; 16]);
                assert_eq!(verdict.is_ok(), ours == theirs);
                assert_eq!(hello.check(&dialler, &challenge).is_ok(), ours == theirs);
                // Nor does it help to tell each what it wants to hear.
                let altered = Hello { version: listener.version, ..hello };
                let (challenge, _) = altered.answer(&listener, RUNTIME, [4; 16]);
                let altered = Challenge { version: dialler.version, ..challenge };
                assert_eq!(hello.check(&dialler, &altered).is_ok(), ours == theirs);
            }
        }
    }
}
