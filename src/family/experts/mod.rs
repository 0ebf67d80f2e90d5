//! Experts: the forms that they are stored in, and the way from any of them to any other.

mod block;
mod form;
mod reform;

pub(crate) use block::ExpertBlock;
pub(crate) use form::Form;
pub(crate) use reform::reform;
