//! The calls that move any serde value.

use super::{Group, call::check, gathering::room_for};
use crate::{
    Error, ErrorKind, Result,
    algorithms::broadcast,
    reduce::TypeTag,
    types::signature::{Operation, Signature},
};
use bytemuck::bytes_of_mut;
use serde::{Serialize, de::DeserializeOwned};

/// MessagePack describes itself, so untagged enums, flattened fields and JSON values all work.
fn encode(operation: Operation, value: &impl Serialize) -> Result<Vec<u8>> {
    rmp_serde::to_vec_named(value).map_err(|error| {
        Error::new(ErrorKind::Argument, format!("the value cannot be serialised: {error}"))
            .during(operation.name())
    })
}

impl Group {
    /// Gives every rank the root's `value`, of any size: a config, a vocabulary. The other ranks'
    /// `value` is ignored, and may be `None`.
    ///
    /// # Errors
    /// Also [`ErrorKind::Mismatch`] if the root's value does not read as a `V`.
    pub async fn broadcast_value<V: Serialize + DeserializeOwned>(
        &mut self,
        value: Option<&V>,
        root: usize,
    ) -> Result<V> {
        let (operation, me) = (Operation::BroadcastValue, self.rank());
        self.check_rank(operation, "root", root)?;
        check(me != root || value.is_some(), operation, || "the root must give a value".into())?;
        let mut bytes = value
            .filter(|_| me == root)
            .map(|value| encode(operation, value))
            .transpose()?
            .unwrap_or_default();
        let call = self.begin(
            Signature::new(operation).root(root).of(TypeTag::NONE),
            operation,
            bytes.len(),
        )?;
        let flow = async {
            let mut length = bytes.len() as u64;
            broadcast(&mut call.group.steps(None, bytes_of_mut(&mut length)), root).await?;
            if me != root {
                bytes = room_for(length, me)?;
            }
            broadcast(&mut call.group.steps(None, &mut bytes), root).await
        }
        .await;
        call.finish(flow).await?;
        self.decode(operation, &bytes, root)
    }

    /// Gives every rank's `value`, in rank order, whatever their sizes.
    ///
    /// # Errors
    /// Also [`ErrorKind::Mismatch`] if a rank's value does not read as a `V`.
    pub async fn allgather_values<V: Serialize + DeserializeOwned>(
        &mut self,
        value: &V,
    ) -> Result<Vec<V>> {
        let operation = Operation::AllgatherValues;
        let parts = self.allgatherv_as(operation, &encode(operation, value)?).await?;
        parts.iter().enumerate().map(|(rank, bytes)| self.decode(operation, bytes, rank)).collect()
    }

    fn decode<V: DeserializeOwned>(
        &mut self,
        operation: Operation,
        bytes: &[u8],
        from: usize,
    ) -> Result<V> {
        rmp_serde::from_slice(bytes).map_err(|error| {
            let deed = format!(
                "disagree on a type: the value of rank {from} does not read as {} ({error})",
                std::any::type_name::<V>()
            );
            self.watch().report(crate::monitor::Evidence::Proof(
                ErrorKind::Mismatch,
                vec![self.rank(), from],
                deed,
            ));
            self.poisoned(operation.name())
        })
    }
}
