//! Typed state. Each kind is a cheap handle whose methods take the backend, or the backend with a
//! [key](crate::Backend::key) selected.
//!
//! | Kind | Opened with | In Flink |
//! |---|---|---|
//! | [`ValueState`] | [`value`](States::value) | `ValueState` |
//! | [`ListState`] | [`list`](States::list) | `ListState` |
//! | [`MapState`] | [`map`](States::map) | `MapState` |
//! | [`ReducingState`] | [`reducing`](States::reducing) | `ReducingState` |
//! | [`AggregatingState`] | [`aggregating`](States::aggregating) | `AggregatingState` |
//! | [`Timers`] | [`event_timers`](States::event_timers), [`processing_timers`](States::processing_timers) | `TimerService` |
//! | [`OperatorList`] | [`split_list`](States::split_list), [`union_list`](States::union_list) | operator `ListState` |
//! | [`BroadcastState`] | [`broadcast`](States::broadcast) | `BroadcastState` |

mod aggregate;
mod common;
mod list;
mod map;
mod open;
mod operator;
mod pages;
mod spec;
mod timers;
mod value;

pub use aggregate::{Aggregate, AggregatingState, ReducingState};
pub use common::{KeyedState, Keys};
pub use list::ListState;
pub use map::MapState;
pub use open::States;
pub(crate) use open::check_name;
pub use operator::{BroadcastState, OperatorList};
pub use spec::Spec;
pub use timers::{EventTime, ProcessingTime, Timer, Timers};
pub use value::ValueState;

pub use crate::backend::Ttl;

/// Runs the manual's examples as tests.
#[cfg(doctest)]
#[doc = include_str!("../../docs/state.md")]
struct Manual;

/// Makes a struct of a `handle` and `types` copyable and printable, whatever those types are.
macro_rules! handle {
    ($name:ident<$($param:ident $(: ?$sized:ident)?),*>) => {
        impl<$($param $(: ?$sized)?),*> $name<$($param),*> {
            pub(super) fn new(handle: crate::backend::Handle) -> Self {
                Self { handle, types: std::marker::PhantomData }
            }
        }

        impl<$($param $(: ?$sized)?),*> Clone for $name<$($param),*> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<$($param $(: ?$sized)?),*> Copy for $name<$($param),*> {}

        impl<$($param $(: ?$sized)?),*> std::fmt::Debug for $name<$($param),*> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_tuple(stringify!($name)).field(&self.handle).finish()
            }
        }
    };
}
use handle;

/// Names types without owning them, so that a handle is `Send` and `Sync` whatever they are.
type Types<A, B = (), C = ()> = std::marker::PhantomData<fn(&A, &B, &C)>;
