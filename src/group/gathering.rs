//! The calls that move data and combine nothing.

use super::{Collective::*, Group, Options, Request};
use crate::{
    Data, ErrorKind, Result,
    types::{NoMemory, Received, signature::Operation, zeroed},
};
use bytemuck::cast_slice;
use std::slice;

impl Group {
    /// The other ranks are in the call that this one cannot make, so the group fails.
    #[cold]
    fn no_memory(&mut self, lack: NoMemory) -> crate::Error {
        self.fail_with(ErrorKind::System, vec![self.rank()], lack.to_string(), "a call")
    }

    #[inline]
    pub(super) fn received<'a, T: Data>(&mut self, buffer: &'a mut [T]) -> Result<Received<'a, T>> {
        Received::reserved(buffer).map_err(|lack| self.no_memory(lack))
    }

    pub(super) fn all_received<'a, T: Data>(
        &mut self,
        buffers: &'a mut [&mut [T]],
    ) -> Result<Vec<Received<'a, T>>> {
        buffers.iter_mut().map(|buffer| self.received(buffer)).collect()
    }

    /// Room for so many `parts` like `input`.
    fn room_for_parts<T: Data>(&mut self, input: &[T], parts: usize) -> Result<Vec<T>> {
        zeroed((input.len() as u64).saturating_mul(parts as u64))
            .map_err(|lack| self.no_memory(lack))
    }

    /// Copies the `data` of `root` into that of every other rank. The root may return before they
    /// have it.
    pub fn broadcast<T: Data>(
        &mut self,
        data: &mut [T],
        root: usize,
    ) -> impl Future<Output = Result<()>> {
        let options = self.claim_options();
        async move {
            let mut data = self.received(data)?;
            let request = Request::of::<T>(Broadcast).root(root);
            self.run_broadcast(options, request.output(data.bytes())).await
        }
    }

    /// Gives every rank's `input`, end to end in rank order. All inputs have the same length.
    pub fn allgather<T: Data>(&mut self, input: &[T]) -> impl Future<Output = Result<Vec<T>>> {
        let options = self.claim_options();
        self.allgather_as(options, Operation::Allgather, input)
    }

    pub(super) async fn allgather_as<T: Data>(
        &mut self,
        options: Options,
        operation: Operation,
        input: &[T],
    ) -> Result<Vec<T>> {
        let mut all = self.room_for_parts(input, self.size())?;
        self.allgather_to(options, operation, input, &mut all).await.map(|()| all)
    }

    async fn allgather_to<T: Data>(
        &mut self,
        options: Options,
        operation: Operation,
        input: &[T],
        output: &mut [T],
    ) -> Result<()> {
        let is_short =
            self.is_short_allgather::<T>(operation, size_of_val(input), size_of_val(output));
        let (input, mut output) = (cast_slice(input), self.received(output)?);
        if is_short {
            let Some(call) = self.start_short(options, Some(input), output.bytes())? else {
                return Ok(());
            };
            return call.finish(Some(input), output.bytes()).await;
        }
        let request = Request::of::<T>(Allgather).named(operation).input(input);
        self.run_allgather(options, request.output(output.bytes())).await
    }

    /// Gives every rank's `value`, in rank order.
    pub fn allgather_one<T: Data>(&mut self, value: T) -> impl Future<Output = Result<Vec<T>>> {
        let options = self.claim_options();
        async move { self.allgather_as(options, Operation::Allgather, slice::from_ref(&value)).await }
    }

    /// Like [`allgather`](Self::allgather), into an `output` that is `size` times as long as `input`.
    pub fn allgather_into<T: Data>(
        &mut self,
        input: &[T],
        output: &mut [T],
    ) -> impl Future<Output = Result<()>> {
        let options = self.claim_options();
        self.allgather_to(options, Operation::Allgather, input, output)
    }

    /// Like [`allgather`](Self::allgather), where `data` has `size` parts and rank `r` has filled in
    /// the `r`th.
    pub fn allgather_in_place<T: Data>(
        &mut self,
        data: &mut [T],
    ) -> impl Future<Output = Result<()>> {
        let options = self.claim_options();
        async move {
            let mut data = self.received(data)?;
            let request = Request::of::<T>(Allgather);
            self.run_allgather(options, request.output(data.bytes())).await
        }
    }

    /// Like [`allgatherv`](Self::allgatherv), where all ranks know that rank `r` gives `counts[r]`
    /// elements. `output` is as long as their sum.
    pub fn allgatherv_into<T: Data>(
        &mut self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
    ) -> impl Future<Output = Result<()>> {
        let options = self.claim_options();
        async move {
            let mut output = self.received(output)?;
            let request = Request::of::<T>(Allgatherv).input(cast_slice(input)).counts(counts);
            self.run_allgather(options, request.output(output.bytes())).await
        }
    }

    /// Like [`allgatherv_into`](Self::allgatherv_into), with rank `r`'s input going straight into
    /// `outputs[r]`, which has its length.
    pub fn allgather_list<T: Data>(
        &mut self,
        input: &[T],
        outputs: &mut [&mut [T]],
    ) -> impl Future<Output = Result<()>> {
        let options = self.claim_options();
        async move {
            let mut outputs = self.all_received(outputs)?;
            let request = Request::of::<T>(Allgatherv).input(cast_slice(input));
            self.run_allgather(options, request.outputs(outputs.iter_mut().map(Received::bytes)))
                .await
        }
    }

    /// Gives `root` every rank's `input`, end to end in rank order. The others get an empty vector.
    pub fn gather<T: Data>(
        &mut self,
        input: &[T],
        root: usize,
    ) -> impl Future<Output = Result<Vec<T>>> {
        let options = self.claim_options();
        async move {
            let mut all =
                self.room_for_parts(input, if self.rank() == root { self.size() } else { 0 })?;
            let mut output = self.received(&mut all)?;
            let request = Request::of::<T>(Gather).root(root).input(cast_slice(input));
            self.run_gather(options, request.output(output.bytes())).await?;
            drop(output);
            Ok(all)
        }
    }

    /// Like [`gather`](Self::gather), into the root's `output`, which is `size` times as long as
    /// `input`. The other ranks' `output` is ignored.
    pub fn gather_into<T: Data>(
        &mut self,
        input: &[T],
        output: &mut [T],
        root: usize,
    ) -> impl Future<Output = Result<()>> {
        let options = self.claim_options();
        async move {
            let mut output = self.received(output)?;
            let request = Request::of::<T>(Gather).root(root).input(cast_slice(input));
            self.run_gather(options, request.output(output.bytes())).await
        }
    }

    /// Like [`gather_into`](Self::gather_into), with rank `r`'s input going straight into the root's
    /// `outputs[r]`. All inputs have the same length.
    pub fn gather_list<T: Data>(
        &mut self,
        input: &[T],
        outputs: &mut [&mut [T]],
        root: usize,
    ) -> impl Future<Output = Result<()>> {
        let options = self.claim_options();
        async move {
            let mut outputs = self.all_received(outputs)?;
            let request = Request::of::<T>(Gather).root(root).input(cast_slice(input));
            self.run_gather(options, request.outputs(outputs.iter_mut().map(Received::bytes))).await
        }
    }

    /// Like [`gatherv`](Self::gatherv), where all ranks know that rank `r` gives `counts[r]` elements.
    /// The root's `output` is as long as their sum, and the other ranks' is ignored.
    pub fn gatherv_into<T: Data>(
        &mut self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
        root: usize,
    ) -> impl Future<Output = Result<()>> {
        let options = self.claim_options();
        async move {
            let mut output = self.received(output)?;
            let request =
                Request::of::<T>(Gatherv).root(root).input(cast_slice(input)).counts(counts);
            self.run_gather(options, request.output(output.bytes())).await
        }
    }

    /// Cuts the root's `input` into `size` parts, and fills rank `r`'s `output` with the `r`th. The
    /// other ranks' `input` is ignored.
    pub fn scatter<T: Data>(
        &mut self,
        input: &[T],
        output: &mut [T],
        root: usize,
    ) -> impl Future<Output = Result<()>> {
        let options = self.claim_options();
        async move {
            let mut output = self.received(output)?;
            let request = Request::of::<T>(Scatter).root(root).input(cast_slice(input));
            self.run_scatter(options, request.output(output.bytes())).await
        }
    }

    /// Like [`scatter`](Self::scatter), with rank `r`'s part coming straight from the root's
    /// `inputs[r]`. All have the same length.
    pub fn scatter_list<T: Data>(
        &mut self,
        inputs: &[&[T]],
        output: &mut [T],
        root: usize,
    ) -> impl Future<Output = Result<()>> {
        let options = self.claim_options();
        async move {
            let mut output = self.received(output)?;
            let request = Request::of::<T>(Scatter)
                .root(root)
                .inputs(inputs.iter().map(|input| cast_slice(input)));
            self.run_scatter(options, request.output(output.bytes())).await
        }
    }

    /// Like [`scatter`](Self::scatter), where rank `r` gets `counts[r]` elements. All ranks give the
    /// same `counts`.
    pub fn scatterv<T: Data>(
        &mut self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
        root: usize,
    ) -> impl Future<Output = Result<()>> {
        let options = self.claim_options();
        async move {
            let mut output = self.received(output)?;
            let request =
                Request::of::<T>(Scatterv).root(root).input(cast_slice(input)).counts(counts);
            self.run_scatter(options, request.output(output.bytes())).await
        }
    }

    /// Cuts `input` into `size` parts and sends the `r`th to rank `r`. The `r`th part of `output`,
    /// which has the same length, comes from rank `r`.
    pub fn alltoall<T: Data>(
        &mut self,
        input: &[T],
        output: &mut [T],
    ) -> impl Future<Output = Result<()>> {
        let options = self.claim_options();
        async move {
            let mut output = self.received(output)?;
            let request = Request::of::<T>(Alltoall).input(cast_slice(input));
            self.run_alltoall(options, request.output(output.bytes())).await
        }
    }

    /// Like [`alltoallv`](Self::alltoallv), into `output`, where rank `r` must send `recv_counts[r]`
    /// elements. If it sends another number, that is a mismatch.
    pub fn alltoallv_into<T: Data>(
        &mut self,
        input: &[T],
        send_counts: &[usize],
        output: &mut [T],
        recv_counts: &[usize],
    ) -> impl Future<Output = Result<()>> {
        let options = self.claim_options();
        async move {
            let mut output = self.received(output)?;
            let request = Request::of::<T>(Alltoallv).counts(send_counts).recv_counts(recv_counts);
            let request = request.input(cast_slice(input));
            self.run_alltoallv(options, request.output(output.bytes())).await
        }
    }

    /// Like [`alltoallv_into`](Self::alltoallv_into): sends `inputs[r]` to rank `r`, and fills
    /// `outputs[r]` from it.
    pub fn alltoall_list<T: Data>(
        &mut self,
        inputs: &[&[T]],
        outputs: &mut [&mut [T]],
    ) -> impl Future<Output = Result<()>> {
        let options = self.claim_options();
        async move {
            let mut outputs = self.all_received(outputs)?;
            let request =
                Request::of::<T>(Alltoallv).inputs(inputs.iter().map(|input| cast_slice(input)));
            self.run_alltoallv(options, request.outputs(outputs.iter_mut().map(Received::bytes)))
                .await
        }
    }
}
