//! Tensors on their way between Python objects and the library.
//!
//! Inwards, [`Importer`] finds an object's memory and wraps it in a `hold::Hold`. Outwards, an
//! [`Owned`] becomes an object of the library that it left.

mod buffer;
mod buffer_abi;
mod dlpack;
pub mod dtypes;
mod export;
mod flat;
mod helpers;
mod hold;
mod import;
mod layout;
mod numpy;
mod owned;
mod recognise;
mod shared_memory;
mod torch;

pub use export::public_class;
pub use flat::Flat;
pub use helpers::GPU;
pub use hold::{Holds, is_held};
pub use import::{Destination, Importer, Source, Streams};
pub use layout::Origin;
pub use owned::Owned;
pub use recognise::{is_lazy, is_out_of_reach, is_plain_tensor};
pub use torch::{TorchDestination, mark_changed};
