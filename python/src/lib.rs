//! `tensorduct._native`, on which the Python package's classes stand.
//!
//! Every call that may wait returns an [`op::Op`]. Python then runs it on the calling thread, polls
//! it from an event loop, or starts it in the background.

#![allow(missing_debug_implementations, reason = "no Rust program can use this crate")]

mod context;
mod copies;
mod error;
mod headroom;
mod keep;
mod lane;
mod logs;
mod members;
mod message;
mod op;
mod pipe;
mod process;
mod publish;
mod receive;
mod rpc;
mod send;
mod tensor;
mod value;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the command line, and gives its exit status.
#[pyfunction]
fn command(py: Python<'_>, launcher: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| tensorduct::cli::main(launcher, arguments))
}

#[pymodule(name = "_native", gil_used = true)]
fn native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    logs::register(module)?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("HINT_AFTER", op::HINT_AFTER.as_secs_f64())?;
    module.add_class::<context::Context>()?;
    module.add_class::<context::Listener>()?;
    module.add_class::<op::Bell>()?;
    module.add_class::<op::Op>()?;
    module.add_class::<pipe::Lane>()?;
    module.add_class::<pipe::Pipe>()?;
    module.add_class::<receive::Incoming>()?;
    module.add_class::<receive::Inbox>()?;
    module.add_class::<tensor::Flat>()?;
    module.add("Tensor", tensor::public_class(module.py())?)?;
    module.add_function(wrap_pyfunction!(command, module)?)?;
    publish::register(module)?;
    rpc::register(module)?;
    value::register(module)?;
    module.add_function(wrap_pyfunction!(op::check_timeout, module)?)?;
    module.add_function(wrap_pyfunction!(tensor::is_held, module)?)?;
    module.add_function(wrap_pyfunction!(op::wait, module)?)?;
    module.add_function(wrap_pyfunction!(process::after_fork, module)?)?;
    module.add_function(wrap_pyfunction!(members::at_exit, module)?)
}
