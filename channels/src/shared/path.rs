use std::{future::ready, sync::Arc};

use bytes::Bytes;
use smallvec::SmallVec;
use tensorduct_core::{
    DType, Device, ErrorKind, RawTensor, Result, Tensor, TensorMut,
    backend::{
        Block, BoxFuture, Fit, InPlace, Job, Loan, MAX_LENT_REGIONS, Owner, Path, Peer, Pool,
        Region, RegionMut, Regions, RegionsMut, Runtime, SameHost,
    },
};
use tensorduct_sys::fork::Birth;

use super::{
    exports::Exports,
    imports::Imports,
    loans::{Borrowed, Guard, Lent},
    protocol::{Origin, Span},
};
use crate::{
    lease::{Claim, Leases, TICKET_LEN},
    wire::malformed,
};

/// Nothing beats a tensor that the peer has mapped already.
const RANK_MAPPED: i32 = 90;
/// A device's copy lands in memory that the peer reads in place, which saves a copy on the host.
const RANK_FROM_DEVICE: i32 = 80;
/// Any other tensor would be copied twice.
const RANK_FROM_HEAP: i32 = -20;

/// Large enough for the receiver to copy one on eight threads.
const STAGING_CHUNK: usize = 8 << 20;
/// Chunks come in few sizes, because each may have to be pinned at both ends.
const SMALLEST_CHUNK: usize = 256 << 10;

/// The most idle bytes that a pipe's pools keep, for the few seconds until they are trimmed.
const IDLE_TENSORS: usize = 1 << 30;
/// A chunk that is dropped while many messages are in flight must soon be made and pinned again.
const IDLE_CHUNKS: usize = 128 * STAGING_CHUNK;

pub(super) struct SharedPath {
    runtime: Runtime,
    host: Arc<dyn SameHost>,
    birth: Birth,
    leases: Leases,
    exports: Arc<Exports>,
    imports: Arc<Imports>,
    borrowed: Arc<Borrowed>,
    tensors: Pool,
    chunks: Pool,
}

impl SharedPath {
    pub(super) fn new(peer: Arc<dyn Peer>, host: Arc<dyn SameHost>) -> Self {
        let runtime = peer.runtime().clone();
        let exports = Exports::new(peer.clone(), host.clone());
        let imports = Imports::new(host.clone());
        runtime.tokio().spawn(Imports::follow(Arc::downgrade(&imports), peer));
        let pool = |cap, origin| {
            let exports = exports.clone();
            Pool::new(cap, move |len| exports.allocate(len, origin))
        };
        Self {
            tensors: pool(IDLE_TENSORS, Origin::Allocated),
            chunks: pool(IDLE_CHUNKS, Origin::Staging),
            leases: Leases::new(host.clone()),
            borrowed: Arc::default(),
            birth: Birth::here(),
            runtime,
            host,
            exports,
            imports,
        }
    }

    fn is_mapped(&self, region: &Region) -> bool {
        let is_known = |block: &Arc<Block>| {
            self.exports.segment_of(block).is_some() || self.imports.key_of(block).is_some()
        };
        region.rows().is_none() && region.block().is_some_and(is_known)
    }

    /// Views a ticket's spans. `keep` makes the owner of each one that lies in the peer's memory.
    ///
    /// Our own memory is viewed through its own owner instead. Otherwise a tensor that goes to and
    /// fro would keep a chain of all its loans alive.
    fn view(
        &self,
        mut spans: &[u8],
        mut keep: impl FnMut(Arc<Block>) -> Result<Owner>,
    ) -> Result<Vec<Tensor>> {
        if spans.len() > MAX_LENT_REGIONS * Span::LEN {
            return Err(malformed("too many shared regions"));
        }
        let mut views = Vec::with_capacity(spans.len() / Span::LEN);
        while !spans.is_empty() {
            let Span { origin, key, offset, len } = Span::read(&mut spans)?;
            let owner = match origin {
                Origin::Returned => self
                    .exports
                    .lent_owner(key)
                    .ok_or_else(|| malformed("back what is not lent"))?,
                _ => keep(self.imports.block(key, origin)?)?,
            };
            let block = owner.block().filter(|block| offset + len <= block.size());
            let first = block.ok_or_else(|| malformed("a region past its segment"))?.address();
            let shape = [len];
            let raw = RawTensor::new((first + offset) as *const u8, DType::U8, &shape);
            // SAFETY: the bytes lie in the block that `owner` keeps mapped. A sender leaves them
            // alone while they are lent or viewed, and a copy that outlasts the loan is discarded.
            views.push(unsafe { Tensor::from_raw(raw, owner) }?);
        }
        Ok(views)
    }

    async fn copy(&self, spans: Bytes, offset: usize, to: RegionsMut) -> Result<()> {
        let views = self.view(&spans, |block| Ok(Owner::of_block(block, ())))?;
        let mut from: Regions = views.iter().map(Tensor::region).collect();
        if from.len().checked_sub(offset).is_none_or(|rest| rest < to.len()) {
            return Err(malformed("a loan that does not cover the tensor"));
        }
        from.advance(offset);
        self.runtime.copy_on_host(from.split_to(to.len()), to).await
    }
}

impl Path for SharedPath {
    fn rank(&self, job: &Job<'_>) -> Option<Fit> {
        Some(match job.source.device() {
            Device::Cpu if self.is_mapped(job.source) => Fit::direct(RANK_MAPPED),
            Device::Cpu => Fit::staged(RANK_FROM_HEAP, STAGING_CHUNK),
            _ => Fit::staged(RANK_FROM_DEVICE, STAGING_CHUNK),
        })
    }

    fn lend(&self, regions: Regions) -> BoxFuture<'_, Result<Loan>> {
        Box::pin(ready(self.lend_now(regions)))
    }

    fn reaches(&self, _: &RegionMut) -> bool {
        true
    }

    fn fetch(
        &self,
        ticket: Bytes,
        offset: usize,
        regions: RegionsMut,
    ) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.leases.while_lent(ticket, move |rest| self.copy(rest, offset, regions)))
    }

    fn stage(&self, device: Device, len: usize) -> Option<Result<TensorMut>> {
        device.is_cpu().then(|| {
            self.borrowed.sweep();
            let size = len.checked_next_power_of_two().unwrap_or(len).max(SMALLEST_CHUNK);
            self.chunks.take(size)?.strided(0, [len], [1])
        })
    }

    fn alloc(&self, len: usize) -> Option<Result<TensorMut>> {
        self.borrowed.sweep();
        // Without a segment the tensor comes from the context's pool, and still arrives.
        let explain = |error: &_| tracing::debug!(%error, len, "cannot allocate shared memory");
        self.tensors.take(len).inspect_err(explain).ok().map(Ok)
    }

    fn in_place(&self) -> Option<&dyn InPlace> {
        Some(self)
    }

    fn detail(&self) -> String {
        "for tensors from this pipe's alloc".into()
    }

    fn trim(&self) {
        self.borrowed.sweep_all();
        self.tensors.trim();
        self.chunks.trim();
    }
}

impl InPlace for SharedPath {
    fn lend_now(&self, regions: Regions) -> Result<Loan> {
        let lease = self.leases.grant()?;
        let mut ticket = Vec::with_capacity(TICKET_LEN + regions.iter().len() * Span::LEN);
        ticket.extend(lease.ticket());
        let mut marks = SmallVec::new();
        for region in &regions {
            let unmapped = || ErrorKind::InvalidInput.because("the tensor is in no shared segment");
            let block = region.block().filter(|_| region.rows().is_none()).ok_or_else(unmapped)?;
            let (origin, key) = match self.exports.segment_of(block) {
                Some(segment) => {
                    let key = self.exports.pass(segment)?;
                    marks.push(self.exports.mark_lent(key, region.owner()));
                    (segment.origin(), key)
                }
                None => (Origin::Returned, self.imports.key_of(block).ok_or_else(unmapped)?),
            };
            let offset = region.address() - block.address();
            Span { origin, key, offset, len: region.len() }.write(&mut ticket);
        }
        let lent = Lent { lease, _marks: marks, _regions: regions };
        Ok(Loan::new(ticket, Guard::new(lent, self.borrowed.clone())))
    }

    fn borrow(&self, mut ticket: &[u8]) -> Result<Vec<Tensor>> {
        let claim = self.leases.claim_unchecked(&mut ticket)?;
        claim.expect_view();
        let (is_alone, mut uncounted, mut shared) = (ticket.len() == Span::LEN, Some(claim), None);
        let views = self.view(ticket, |block| {
            match uncounted.take().map(Claim::view).transpose()? {
                Some(view) if is_alone => return Ok(Owner::of_block(block, view)),
                Some(view) => shared = Some(Arc::new(view)),
                None => {}
            }
            Ok(Owner::of_block(block, shared.clone()))
        });
        // Unless a view is counted, only this shows that the peer still held what it sent back.
        uncounted.iter().try_for_each(Claim::check_word).and(views)
    }
}

impl Drop for SharedPath {
    fn drop(&mut self) {
        if !self.birth.is_inherited() {
            std::mem::take(&mut self.borrowed).outlive_pipe(self.host.clone(), &self.runtime);
        }
    }
}
