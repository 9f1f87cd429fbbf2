//! Takes up an edit of the pipeline: works out what it makes stale, and whether the edited
//! transforms can run at once or must wait for their backfill.

mod impact;
mod old_chain;
mod review;
mod stale_tables;
mod unread_ddl;

use plugin_sdk::{Shape, TableName};

pub use self::impact::{Impact, Version, check_fits_without_ddl};
pub use self::unread_ddl::after_ddl;

fn shape_named<'s>(shapes: &'s [Shape], name: &TableName) -> Option<&'s Shape> {
    shapes.iter().find(|shape| shape.name == *name)
}
