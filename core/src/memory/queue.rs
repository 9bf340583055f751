use std::{
    collections::{VecDeque, vec_deque},
    option,
};

/// A queue whose first item needs no allocation. Most transfers have one region.
#[derive(Clone, Debug)]
pub(super) struct Queue<T> {
    /// Empty only if `rest` is.
    first: Option<T>,
    /// Boxed, so that the common queue is small, and quick to clone and to drop.
    #[allow(clippy::box_collection)]
    rest: Option<Box<VecDeque<T>>>,
}

/// The items of a [`Regions`](super::Regions), in order.
#[derive(Clone, Debug)]
pub struct Items<First, Rest>(First, Rest);

pub(super) type Iter<'a, T> = Items<option::Iter<'a, T>, vec_deque::Iter<'a, T>>;
pub(super) type IntoIter<T> = Items<option::IntoIter<T>, vec_deque::IntoIter<T>>;

impl<First: Iterator, Rest: Iterator<Item = First::Item>> Iterator for Items<First, Rest> {
    type Item = First::Item;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.0.next().or_else(|| self.1.next())
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let len = self.0.size_hint().0 + self.1.size_hint().0;
        (len, Some(len))
    }
}

impl<First: ExactSizeIterator, Rest: ExactSizeIterator<Item = First::Item>> ExactSizeIterator
    for Items<First, Rest>
{
}

impl<T> Queue<T> {
    #[inline]
    pub fn of(first: Option<T>) -> Self {
        Self { first, rest: None }
    }

    pub fn push_back(&mut self, item: T) {
        match self.first {
            None => self.first = Some(item),
            Some(_) => self.rest.get_or_insert_default().push_back(item),
        }
    }

    pub fn pop_front(&mut self) -> Option<T> {
        std::mem::replace(&mut self.first, self.rest.as_mut().and_then(|rest| rest.pop_front()))
    }

    pub fn front_mut(&mut self) -> Option<&mut T> {
        self.first.as_mut()
    }

    pub fn iter(&self) -> Iter<'_, T> {
        Items(self.first.iter(), self.rest.as_ref().map(|rest| rest.iter()).unwrap_or_default())
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.first
            .iter_mut()
            .chain(self.rest.as_mut().map(|rest| rest.iter_mut()).unwrap_or_default())
    }

    pub fn into_iter(self) -> IntoIter<T> {
        Items(self.first.into_iter(), self.rest.map(|rest| *rest).unwrap_or_default().into_iter())
    }
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { first: None, rest: None }
    }
}
