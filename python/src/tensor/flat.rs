use pyo3::prelude::*;

/// A contiguous tensor's elements as one dimension, which autograd does not see being written. It
/// stands for `tensor.data.view(-1)`, which takes a tenth of a GPU transfer's time on the host.
#[pyclass(frozen, module = "tensorduct._native")]
pub struct Flat(pub(super) Py<PyAny>);

#[pymethods]
impl Flat {
    #[new]
    fn new(tensor: Py<PyAny>) -> Self {
        Self(tensor)
    }
}
