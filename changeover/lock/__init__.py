"""The Lease that lets one operation at a time work on an object, and the cleanups that outlive one."""
