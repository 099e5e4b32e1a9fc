// The parts of Asio that are not templates, compiled once.
#include "net/task.hpp"

#include <boost/asio/impl/src.hpp>
#include <boost/asio/ssl/impl/src.hpp>
