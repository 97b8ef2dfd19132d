//! Calls that take one round of a host's slots, and so would spend most of their time getting there.
//!
//! They post what the general path would post, so ranks need not take the same way.

use super::{Collective, Group, Options, Request, request::Division};
use crate::{
    Data, Element, Op, Result,
    reduce::{Kernel, Reduction},
    topology::select,
    types::{
        Plan, Scheme,
        signature::{Operation, Signature},
    },
};
use allhands_transports::copy;

/// No longer part is gathered this way.
const SHORT: usize = 4 << 10;

/// A call that is known to be short.
#[derive(Clone, Copy)]
pub(super) struct Short {
    signature: Signature,
    operation: Operation,
    /// With none, it gathers.
    kernel: Option<&'static dyn Kernel>,
}

impl Group {
    #[inline(always)]
    fn short(&self, plan: Plan, part: usize, call: Short) -> Option<Short> {
        let fits =
            plan.scheme == Scheme::Slots && part <= plan.block && self.engine.slots.is_some();
        fits.then_some(Short { signature: call.signature.plan(plan), ..call })
    }

    #[inline(always)]
    pub(super) fn short_barrier(&self, operation: Operation) -> Option<Short> {
        let reduction = Reduction::of_nothing();
        let call = Short {
            signature: Signature::new(operation),
            operation,
            kernel: Some(reduction.kernel),
        };
        self.short(select::allreduce_in_slots(&self.topology, 0, &reduction)?, 0, call)
    }

    #[inline(always)]
    pub(super) fn short_allreduce<T: Element>(
        &self,
        options: &Options,
        op: Op,
        bytes: usize,
    ) -> Option<Short> {
        let request = Request::reducing::<T>(Collective::Allreduce, op);
        let reduction =
            Reduction::new(crate::types::Scalar::of::<T>(), op, self.topology.reproducible)?;
        let reduction = reduction.compressed(options.compression.unwrap_or(self.usual.compression));
        let signature =
            request.signature().length(request.length(bytes)).compression(reduction.compression);
        let call =
            Short { signature, operation: request.operation, kernel: Some(reduction.kernel) };
        self.short(select::allreduce_in_slots(&self.topology, bytes, &reduction)?, bytes, call)
    }

    #[inline(always)]
    pub(super) fn short_allgather<T: Data>(
        &self,
        operation: Operation,
        part: usize,
        whole: usize,
    ) -> Option<Short> {
        if !(1..=SHORT).contains(&part) || whole != part * self.size() {
            return None;
        }
        let request = Request::of::<T>(Collective::Allgather).named(operation);
        let call =
            Short { signature: Division::Even(part).sign(&request, &[]), operation, kernel: None };
        self.short(select::allgather(&self.topology, whole), part, call)
    }

    /// With no `input`, it works in place.
    pub(super) async fn run_short(
        &mut self,
        options: Options,
        Short { signature, operation, kernel }: Short,
        input: Option<&[u8]>,
        output: &mut [u8],
    ) -> Result<()> {
        let mut call = self.enter(options, signature, operation, output.len())?;
        let length = input.map_or(output.len(), <[u8]>::len);
        if let Some(slots) = &mut call.group.engine.slots {
            copy(slots.open(length).0, input.unwrap_or(output));
        }
        let Self { engine, topology, .. } = &mut *call.group;
        let met = match engine.post(topology, 0) {
            Ok(true) => engine.meet(topology).await,
            other => other.map(drop),
        };
        if let Some(slots) = engine.slots.as_mut().filter(|_| met.is_ok() && length > 0) {
            let (posts, me, size) = (slots.open(0).1, topology.host.me, topology.host.size());
            let part = |member| if member == me { input } else { Some(posts.of(member, length)) };
            match kernel {
                Some(kernel) => kernel.fold(output, size, &part, size),
                None => (0..size).for_each(|member| {
                    copy(
                        &mut output[member * length..][..length],
                        part(member).unwrap_or_default(),
                    );
                }),
            }
        }
        if met.is_ok() && call.finish_now() { Ok(()) } else { call.finish(met).await }
    }
}
