use std::{fmt, ops::Deref, sync::Arc};

const INLINE: usize = 4;

/// A tensor's extents. Making or cloning the usual ones takes a few instructions and no allocation.
#[derive(Clone)]
pub(crate) enum Shape {
    /// The rank fills its word. Padding would be copied in overlapping pieces, which stalls a clone.
    Inline(u32, [usize; INLINE]),
    Shared(Arc<[usize]>),
}

impl From<&[usize]> for Shape {
    #[inline]
    fn from(extents: &[usize]) -> Self {
        match extents.len() {
            rank @ ..=INLINE => Self::Inline(
                rank as u32,
                std::array::from_fn(|dim| *extents.get(dim).unwrap_or(&0)),
            ),
            _ => Self::Shared(extents.into()),
        }
    }
}

impl Deref for Shape {
    type Target = [usize];

    #[inline]
    fn deref(&self) -> &[usize] {
        match self {
            Self::Inline(rank, extents) => &extents[..(*rank as usize).min(INLINE)],
            Self::Shared(extents) => extents,
        }
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
