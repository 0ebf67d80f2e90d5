//! [`Plane`]: all of a tensor's codes, or all its scales, as bytes that clones and slices share.

use std::ops::{Deref, Range};
use std::panic::RefUnwindSafe;
use std::sync::Arc;

/// Bytes that someone else made, such as a mapped file.
type Lent = Arc<dyn AsRef<[u8]> + Send + Sync + RefUnwindSafe>;

#[derive(Clone)]
enum Owner {
    Heap(Arc<Vec<u8>>),
    Foreign(Lent),
}

/// The elements or the scales of a tensor.
#[derive(Clone)]
pub(crate) struct Plane {
    owner: Owner,
    range: Range<usize>,
}

impl Plane {
    pub fn foreign(bytes: Lent) -> Self {
        Self { range: 0..(*bytes).as_ref().len(), owner: Owner::Foreign(bytes) }
    }

    pub fn slice(&self, part: Range<usize>) -> Self {
        let start = self.range.start;
        Self { owner: self.owner.clone(), range: start + part.start..start + part.end }
    }

    /// `len` bytes to overwrite: in the same allocation, if no other plane shares it.
    pub fn overwrite(&mut self, len: usize) -> &mut [u8] {
        if !matches!(&self.owner, Owner::Heap(bytes) if Arc::strong_count(bytes) == 1 && bytes.capacity() >= len)
        {
            self.owner = Owner::Heap(Arc::new(vec![0; len]));
        }
        self.range = 0..len;
        let Owner::Heap(bytes) = &mut self.owner else {
            unreachable!("any other was just replaced")
        };
        let bytes = Arc::make_mut(bytes);
        bytes.resize(len, 0);
        bytes
    }
}

impl From<Vec<u8>> for Plane {
    fn from(bytes: Vec<u8>) -> Self {
        Self { range: 0..bytes.len(), owner: Owner::Heap(Arc::new(bytes)) }
    }
}

impl Deref for Plane {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.owner {
            Owner::Heap(bytes) => &bytes[self.range.clone()],
            Owner::Foreign(bytes) => &(**bytes).as_ref()[self.range.clone()],
        }
    }
}

impl PartialEq for Plane {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}
