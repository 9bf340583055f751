//! The one place where a user's device pointer is checked.

use std::{fmt::Display, ops::Range};

use tensorduct_core::{ErrorKind, Result};
use tensorduct_sys::cuda::{Gpu, MemoryKind};

use crate::cuda::failure;

/// Fails unless `gpu` can address all of `extent`. A copy that faulted would cost the process its
/// CUDA context. Gives the mapped memory around it.
pub(super) fn check(gpu: &Gpu, extent: Range<usize>) -> Result<Range<usize>> {
    let (start, len, ordinal) = (extent.start, extent.len(), gpu.ordinal());
    let invalid = |why: &dyn Display| {
        Err(ErrorKind::InvalidInput.because(format_args!(
            "the {len} B at {start:#x} are labelled cuda:{ordinal}, but {why}"
        )))
    };
    let Some(allocation) = gpu.allocation_at(start).map_err(failure)? else {
        return invalid(match start {
            0 => &"the pointer is null",
            _ => &"they are not GPU memory: they are the host's, or have been freed",
        });
    };
    match allocation.kind {
        MemoryKind::PinnedHost => return invalid(&"they are pinned host memory: label them cpu"),
        // Every GPU can address managed memory, wherever it was allocated.
        MemoryKind::Managed => {}
        _ if allocation.ordinal != ordinal => {
            return invalid(&format_args!("they are on cuda:{}", allocation.ordinal));
        }
        _ if allocation.is_foreign => {
            return invalid(&"they belong to a context other than the GPU's primary one");
        }
        _ => {}
    }
    let mut mapped = allocation.range;
    if allocation.kind == MemoryKind::Unexportable {
        // Virtual memory is mapped chunk by chunk, and a tensor may span neighbouring reservations.
        mapped = start..start;
        while mapped.end < extent.end {
            match gpu.mapped_range(mapped.end) {
                Ok(chunk) if chunk.end > mapped.end => mapped.end = chunk.end,
                _ => break,
            }
        }
    }
    if mapped.end < extent.end {
        return invalid(&format_args!("only the first {} B are mapped", mapped.end - start));
    }
    Ok(mapped)
}
