// Reads the fields of a form, as the engines' audio and image routes take it.
//
// It follows Starlette and python-multipart, which both engines use. A form that two parsers could read differently is
// refused, because the request might otherwise go to the worker of another model than the one that the engine reads.
#pragma once

#include <functional>
#include <string_view>

namespace kvatlas {

enum class FormKind { none, multipart, url_encoded };

FormKind form_kind(std::string_view content_type);

/// The views last for the call.
using FormVisitor = std::function<void(std::string_view name, std::string_view value)>;

/// Visits each field that is not a file, in order. Throws RequestError if the form is malformed.
void read_form(std::string_view content_type, std::string_view body, const FormVisitor& visit);

}  // namespace kvatlas
