//! Write transforms for `cdc-run`.
//!
//! Most plugins think in rows, and implement [`RowTransform`]:
//!
//! ```
//! use plugin_sdk::{NoConfig, Result, Row, RowContext, RowTransform, Setup};
//!
//! struct HideEmail;
//!
//! impl RowTransform for HideEmail {
//!     type Config = NoConfig;
//!
//!     fn new(_: NoConfig, _: &Setup) -> Result<Self> {
//!         Ok(HideEmail)
//!     }
//!
//!     fn row<'a>(&mut self, mut row: Row<'a>, _: &RowContext) -> Result<Option<Row<'a>>> {
//!         match row.get::<Option<String>>("EMAIL")? {
//!             Some(email) if email.ends_with(".test") => return Ok(None),
//!             Some(_) => row.set("EMAIL", "hidden"),
//!             None => {}
//!         }
//!         Ok(Some(row))
//!     }
//! }
//!
//! plugin_sdk::export_rows!(HideEmail);
//! ```
//!
//! A plugin that keeps state, or turns one event into many, implements [`Transform`].
//! `cdc-run plugin new` makes a crate for either, and `cdc-run plugin build` builds it, as a `cdylib`
//! for `wasm32-unknown-unknown`. Try it natively with [`testing::Harness`].
#![warn(missing_docs)]

#[cfg(all(target_arch = "wasm32", not(target_feature = "atomics")))]
#[doc(hidden)]
pub mod allocator;
#[cfg(target_arch = "wasm32")]
#[allow(missing_docs, unsafe_code, clippy::all, clippy::restriction, reason = "generated code")]
#[rustfmt::skip]
mod bindings;
mod bytes;
mod column;
#[doc(hidden)]
pub mod compact;
mod decimal;
mod declarations;
mod driver;
#[doc(hidden)]
pub mod edits;
mod event;
#[cfg(target_arch = "wasm32")]
#[doc(hidden)]
pub mod guest;
mod hiding;
mod host;
#[doc(hidden)]
pub mod index;
#[doc(hidden)]
pub mod marks;
mod memory_host;
mod moment;
pub mod names;
#[doc(hidden)]
pub mod note;
#[doc(hidden)]
pub mod packed_writes;
mod pending;
mod row;
mod rows;
mod scan;
mod setup;
mod shape;
mod short_decimal;
mod state;
mod table;
pub mod testing;
mod token;
mod transform;
mod value;

pub use anyhow::{Context, Error, Result, anyhow, bail, ensure};
pub use column::{Column, Type};
pub use decimal::Decimal;
#[doc(hidden)]
pub use declarations::Declarations;
pub use event::{Event, Head, Op};
#[doc(hidden)]
pub use hiding::Hiding;
pub use host::{Level, log};
pub use moment::{Moment, Zone};
pub use row::{Absent, Row};
pub use rows::{RowContext, RowTransform, Rows};
pub use setup::{LostColumns, Setup};
pub use shape::{NoSuchColumn, Shape};
pub use state::{Scan, State};
pub use table::{TableMap, TableName};
pub use transform::{NoConfig, Output, StateOutdated, Traits, Transform};
pub use value::{Bytes, FromValue, Kind, Value};

/// The remedy, for the end of a message, where only reading the source again helps.
pub const RESYNC: &str = "run `cdc-run resync` on the pipeline file. A capture or a file must first be \
    replaced with one that begins with a new snapshot";

/// Makes a [`Transform`] the plugin that this crate compiles to.
#[macro_export]
macro_rules! export {
    ($transform:ty) => {
        #[cfg(target_arch = "wasm32")]
        const _: () = {
            type Exported = $crate::guest::Plugin<$transform>;
    $crate::guest::export_world!(Exported with_types_in $crate::guest);
        };
        // Natively nothing is exported, but the same code is checked and counts as used.
        #[cfg(not(target_arch = "wasm32"))]
        const _: () = {
            let _ = $crate::testing::Harness::new::<$transform>;
        };
    };
}

/// Makes a [`RowTransform`] the plugin that this crate compiles to.
#[macro_export]
macro_rules! export_rows {
    ($transform:ty) => {
        $crate::export!($crate::Rows<$transform>);
    };
}

/// Gives the plugin an allocator that is quicker for the small blocks that events need.
#[macro_export]
macro_rules! quick_allocator {
    () => {
        #[cfg(target_arch = "wasm32")]
        #[global_allocator]
        static ALLOCATOR: $crate::allocator::Allocator = $crate::allocator::Allocator::new();
    };
}
