//! Where a Python object keeps its elements, and whose it is.

use std::ops::Range;

use pyo3::{PyResult, exceptions::PyTypeError};
use smallvec::{SmallVec, smallvec};
use tensorduct::{DType, Device, RawTensor};

/// The library whose type a tensor had at its sender. The numbers travel in a message's hints.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Other = 0,
    NumPy = 1,
    Torch = 2,
    CuPy = 3,
}

impl Origin {
    pub fn named(library: &str) -> Self {
        match library {
            "numpy" | "jax" => Self::NumPy,
            "torch" => Self::Torch,
            "cupy" => Self::CuPy,
            _ => Self::Other,
        }
    }
}

#[derive(Clone)]
pub struct Layout {
    pub address: usize,
    pub dtype: DType,
    pub shape: SmallVec<[usize; 4]>,
    /// In elements. Empty if contiguous.
    pub strides: SmallVec<[isize; 4]>,
    pub device: Device,
    pub read_only: bool,
}

impl Layout {
    /// Forgets strides that say nothing, which spares the library from analysing them.
    pub fn simplified(mut self) -> Self {
        let mut expected = 1isize;
        let is_dense = self.shape.iter().zip(&self.strides).rev().all(|(&count, &stride)| {
            let fits = count == 1 || stride == expected;
            expected = expected.wrapping_mul(count as isize);
            fits
        });
        if is_dense || self.is_empty() {
            self.strides.clear();
        }
        self
    }

    pub fn flatten(&mut self) -> PyResult<()> {
        if !self.strides.is_empty() {
            return Err(PyTypeError::new_err("it is not contiguous"));
        }
        self.shape = smallvec![self.span() / self.dtype.size()];
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    pub fn raw(&self) -> RawTensor<'_> {
        let raw = RawTensor::new(self.address as *const u8, self.dtype, &self.shape);
        match self.strides.is_empty() {
            true => raw.device(self.device),
            false => raw.device(self.device).strides(&self.strides),
        }
    }

    /// The bytes from the first element to the end of the last, if no stride is negative.
    pub fn span(&self) -> usize {
        let steps = self.shape.iter().zip(&self.strides);
        let elements = match self.strides.is_empty() {
            true => self.shape.iter().fold(1, |all: usize, &count| all.saturating_mul(count)),
            false => steps.fold(1, |all: usize, (&count, &stride)| {
                all.saturating_add((count - 1).saturating_mul(stride as usize))
            }),
        };
        elements.saturating_mul(self.dtype.size())
    }

    pub fn lies_in(&self, memory: &Range<usize>) -> bool {
        self.is_empty()
            || memory.contains(&self.address) && self.span() <= memory.end - self.address
    }
}
